"""Looks at the first calls of a module in a step: their batch, and whether they evaluate.

It stops listening to the module hook as soon as it has seen training resume.
"""

from typing import Any, Callable, Dict, Optional, Set

import torch

from ...core.clock import now_ns
from ...core.evaluation import Evaluation
from ...core.hooks import Args
from ...core.inference import Inference
from ...core.steps import WARM_UP_STEPS
from ...core.watch import Watch
from .engine import EngineState
from .forwarded_batches import ForwardedBatches
from .loaders import Loaders
from .module_hook import ModuleHook
from .rollouts import Rollouts
from .top_level import is_tracing

LABEL = "forward"
MOST_MODULES = 256
MOST_CALLS_WATCHED = 50000


class Forwards:
    def __init__(
        self,
        watch: Watch,
        inference: Inference,
        evaluation: Evaluation,
        engine: EngineState,
        hook: ModuleHook,
        loaders: Loaders,
        rollouts: Rollouts,
    ) -> None:
        self._watch, self._inference, self._evaluation = watch, inference, evaluation
        self._engine, self._hook = engine, hook
        self._loaders, self._rollouts = loaders, rollouts
        self._follows_modes = False
        self.on_model: Callable[[Any], None] = lambda model: None  # As training first calls it.
        self.on_evaluated: Optional[Callable[[Any, Any], None]] = None  # A module, and its result.
        loaders.on_doubtful_fetch = self.look_for_evaluation
        rollouts.on_other_call, rollouts.on_suspicion = self._look_at, self._follow_modes
        self.reset()

    def install(self) -> None:
        self._watch.hooks.patch(LABEL, torch.nn.Module, "eval", self._before_eval)

    def reset(self) -> None:
        self._stop_looking()
        self.skips_next_batch = False
        self._announced_at = -1
        self._calls = 0
        self._batches = ForwardedBatches(self._watch.steps)
        self._training_flags: Dict[int, bool] = {}
        # Teachers, targets and frozen parts run without gradients on every step.
        self._gradient_free_steps: Dict[int, int] = {}
        self._routine: Set[int] = set()
        self._evaluated: Optional[int] = None
        self._maybe_training_ns = 0
        self._resumed = self._counts = False

    def look(self, counts: bool) -> None:
        """Look at the calls to come, until one is seen to train. With `counts`, count its batch."""
        if self._inference.is_possible or self._rollouts.site is not None:
            return
        self.is_looking, self._counts, self._resumed, self._calls = True, counts, False, 0
        self._batches.begin()
        self._hook.before.add(LABEL, self._before_call)

    def look_for_evaluation(self) -> None:
        if not self.is_looking:
            self.look(counts=False)

    def _stop_looking(self) -> None:
        self.is_looking = False
        self._hook.before.discard(self._before_call)
        self._hook.after.discard(self._after_call)

    def _look_at(self, module: Any, args: Args) -> None:
        self.look(counts=True)
        self._before_call(module, args)

    def _before_eval(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._watch.spans.is_outermost():
            self._announced_at = self._watch.steps.count
            self.look_for_evaluation()

    def _before_call(self, module: Any, args: Args) -> None:
        watch = self._watch
        if self._engine.in_backward or not watch.spans.is_outermost():
            return
        self._calls += 1
        if self._calls > MOST_CALLS_WATCHED:
            self._stop_looking()
        elif self._batches.is_following:
            if not self._batches.follow(module, args):
                self._stop_looking()
        elif self._begins_rollout(module, args):
            self._stop_looking()
        elif self._resumed or self._is_training(module):
            is_noted = self._calls == 0 and self._counts and watch.steps.count <= WARM_UP_STEPS
            if is_noted:
                watch.note_training_call(takes_batch=True)
                watch.hooks.attempt("settings", self.on_model, module)
            # A teacher or a policy, which runs without gradients, may get another batch.
            if torch.is_grad_enabled() and not self._count_batch(module, args, is_noted):
                self._stop_looking()

    def _count_batch(self, module: Any, args: Args, is_noted: bool) -> bool:
        """Return whether further calls may tell more of the batch."""
        if not self._counts:
            return False
        if not (is_noted or self._batches.calls) and self._watch.steps.count <= WARM_UP_STEPS:
            self._watch.note_training_call(takes_batch=True)
        if self.skips_next_batch or self._loaders.gave_tensors or is_tracing():
            self.skips_next_batch = False
            return False
        return bool(self._watch.hooks.attempt_in_detail(LABEL, self._batches.count, module, args))

    def _begins_rollout(self, module: Any, args: Args) -> bool:
        if torch.is_grad_enabled() or self._resumed or self._evaluation.is_open:
            return False
        return not self._hook.is_suspended and self._rollouts.begin(module, args)

    def _after_call(self, module: Any, result: Any) -> None:
        if self._evaluation.is_open and not self._maybe_training_ns:
            self._evaluation.extend(now_ns())
            if self.on_evaluated is not None:
                self.on_evaluated(module, result)

    def _is_training(self, module: Any) -> bool:
        key, evaluation = id(module), self._evaluation
        switched_to_eval = self._training_flags.get(key, False) and not module.training
        if torch.is_grad_enabled():
            if evaluation.is_open and key not in self._training_flags and self._evaluated:
                return False  # A submodule, in an evaluation that leaves gradients on.
            if switched_to_eval:
                # Either evaluation, or training that never switched back. Backward will tell.
                self._evaluate()
                evaluation.extend(now_ns())
                self._maybe_training_ns, self._evaluated = now_ns(), key
                return False
        elif evaluation.is_open or switched_to_eval or not self._is_routine(key):
            self._maybe_training_ns = 0
            self._evaluate()
            return False
        if self._maybe_training_ns:
            evaluation.extend(self._loaders.training_fetch_ns or now_ns())
        self._end_evaluation()
        if len(self._training_flags) < MOST_MODULES:
            self._training_flags[key] = module.training
        self._resumed, self._calls = True, 0
        return True

    def _is_routine(self, key: int) -> bool:
        """Whether this module ran without gradients in the first steps, as a teacher does."""
        steps = self._watch.steps.count
        if key not in self._routine and len(self._gradient_free_steps) < MOST_MODULES:
            if self._gradient_free_steps.get(key) == steps - 1 and steps <= WARM_UP_STEPS:
                self._routine.add(key)
            self._gradient_free_steps[key] = steps
        return key in self._routine

    def _evaluate(self) -> None:
        loaders, steps = self._loaders, self._watch.steps.count
        if not self._evaluation.is_open:
            is_announced = self._announced_at == steps or loaders.pending
            if not (is_announced or loaders.training_fetch_ns) and steps > WARM_UP_STEPS:
                self._follow_modes()
            loaders.begin_evaluation()
            self._hook.after.add(LABEL, self._after_call)
        if loaders.pending:
            loaders.give_to_evaluation()

    def _follow_modes(self) -> None:
        """Look whenever gradients go off, for a job that evaluates without calling eval()."""
        if not self._follows_modes and not self._hook.is_suspended:
            self._follows_modes = True
            for owner, name in (
                (torch.no_grad, "__enter__"),
                (getattr(torch, "inference_mode", torch.no_grad), "__enter__"),
                (torch.set_grad_enabled, "__enter__"),
                (torch.nn.Module, "train"),
            ):
                self._watch.hooks.patch(LABEL, owner, name, self._before_mode)

    def _before_mode(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if not self.is_looking and not self._rollouts.are_in_every_step:
            self.look(counts=False)

    def _end_evaluation(self) -> None:
        if self._evaluation.is_open:
            self._loaders.give_to_evaluation(ending=True)
            self._evaluation.close()
            self._hook.after.discard(self._after_call)
        self._evaluated, self._maybe_training_ns = None, 0

    def settle(self) -> None:
        """Take whatever came last for training, since a backward pass has begun."""
        if self._rollouts.site is not None:
            self._rollouts.end()
        if self._evaluation.is_open:
            if self._maybe_training_ns and self._evaluated:
                self._training_flags[self._evaluated] = False
            self._end_evaluation()
        if self.is_looking:
            self._stop_looking()
