"""Sees the first module call after each backward pass: its batch, and whether it evaluates.

A global hook costs 4 µs for every submodule, so this one takes itself out as soon as it has
seen training resume. It leaves nothing on the model, and so nothing in a checkpoint.
"""

from typing import Any, Dict, Optional, Set

import torch

from ...core.clock import now_ns
from ...core.hooks import Args
from ...core.watch import WARM_UP_STEPS, Counts
from .batches import BatchCounter, is_single_sample, leaves_of
from .loaders import Loaders
from .top_level import POST_HOOKS, PRE_HOOKS

HOOK_ID = -1  # torch numbers its own handles from zero.
MOST_MODULES = 256
MOST_CALLS_WATCHED = 50000
MOST_CALLS_WITHOUT_TENSORS = 8


class Forwards:
    def __init__(self, loop: Any, loaders: Loaders, rollouts: Any) -> None:
        self._loop = loop
        self._watch = loop.watch
        self._hooks = loop.hooks
        self._follows_modes = False
        self._loaders = loaders
        self._rollouts = rollouts
        self.compiled = False
        self.reset()

    def install(self) -> None:
        self._hooks.patch("forward", torch.nn.Module, "eval", self._before_eval)

    def _before_eval(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if self._watch.is_training_thread() and not self._watch.depth:
            self._loop.leave_fast_path()
            self._announced_at = self._watch.steps

    def reset(self) -> None:
        self.disarm()
        self._announced_at = -1
        self.skip_next_batch = False
        self._calls = self._calls_counted = 0
        self._awaited: Any = None  # The shape of the model's input, until its batch axis is known.
        self._batch_axis: Optional[int] = None
        self._counter = BatchCounter()
        self._training_flags: Dict[int, bool] = {}
        # Teachers, targets and frozen parts run without gradients on every step.
        self._gradient_free_steps: Dict[int, int] = {}
        self._routine: Set[int] = set()
        self._evaluated: Optional[int] = None
        self._maybe_training_ns = 0
        self._resumed = False
        self._looped: Optional[int] = None
        self._loop_calls = 0

    def arm(self) -> None:
        if self._loop.inference.is_possible or self._rollouts.site is not None:
            return
        self.looking = True
        self._resumed = False
        self._looped = self._awaited = None
        self._calls = self._calls_counted = 0
        # torch.compile would trace a global hook, and guard on its presence.
        if not self.compiled and "forward" not in self._hooks.failed:
            PRE_HOOKS[HOOK_ID] = self.before_call

    def disarm(self) -> None:
        self.looking = False
        self.remove_hooks()

    def remove_hooks(self) -> None:
        PRE_HOOKS.pop(HOOK_ID, None)
        POST_HOOKS.pop(HOOK_ID, None)

    def before_call(self, module: Any, args: Args) -> None:
        watch = self._watch
        if not self.looking or watch.depth or not watch.is_training_thread():
            return None
        try:
            if not self._loop.in_detail and torch.is_grad_enabled() and module.training:
                return self.disarm()
            self._loop.leave_fast_path()
            self._calls += 1
            if self._calls > MOST_CALLS_WATCHED:
                self.disarm()
            elif self._awaited is not None:
                self._find_batch_axis(module, args)
            elif self._looped is not None:
                self._loop_calls += id(module) == self._looped
            elif self._begins_rollout(module, args):
                self.disarm()
            elif self._resumed or self._is_training(module):
                if self._calls == 0 and watch.steps <= WARM_UP_STEPS:
                    watch.note_training_call(takes_batch=True)
                if torch.is_grad_enabled():  # A teacher or a policy may get another batch.
                    self._count_batch(module, args)
        except Exception as error:
            self.disarm()
            self._hooks.fail("forward", error)
        return None

    def _begins_rollout(self, module: Any, args: Args) -> bool:
        if torch.is_grad_enabled() or self._resumed or self._loop.evaluation.open:
            return False
        return not self.compiled and bool(self._rollouts.begin(module, args))

    def after_call(self, *_call: Any) -> None:
        if self._loop.evaluation.open and not self._maybe_training_ns:
            self._loop.evaluation.extend(now_ns())

    def _is_training(self, module: Any) -> bool:
        key = id(module)
        switched_to_eval = self._training_flags.get(key, False) and not module.training
        if torch.is_grad_enabled():
            if self._loop.evaluation.open and key not in self._training_flags and self._evaluated:
                return False  # A submodule, in an evaluation that leaves gradients on.
            if switched_to_eval:
                # Either evaluation, or training that never switched back. Backward will tell.
                self._evaluate()
                self._loop.evaluation.extend(now_ns())
                self._maybe_training_ns = now_ns()
                self._evaluated = key
                return False
        elif self._loop.evaluation.open or switched_to_eval or not self._is_routine(key):
            self._maybe_training_ns = 0
            self._evaluate()
            return False
        if self._maybe_training_ns:
            self._loop.evaluation.extend(self._loaders.next_training_fetch_ns() or now_ns())
        self._end_evaluation()
        if len(self._training_flags) < MOST_MODULES:
            self._training_flags[key] = module.training
        self._resumed = True
        self._calls = 0
        return True

    def _is_routine(self, key: int) -> bool:
        steps = self._watch.steps
        if key not in self._routine and len(self._gradient_free_steps) < MOST_MODULES:
            if self._gradient_free_steps.get(key) == steps - 1 and steps <= WARM_UP_STEPS:
                self._routine.add(key)
            self._gradient_free_steps[key] = steps
        return key in self._routine

    def _evaluate(self) -> None:
        if not self._loop.evaluation.open:
            announced = self._announced_at == self._watch.steps or self._loaders.pending
            if not announced and self._watch.steps > WARM_UP_STEPS:
                self.follow_modes()
            self._loaders.begin_evaluation()
            if not self.compiled:
                POST_HOOKS[HOOK_ID] = self.after_call
        if self._loaders.pending:
            self._loaders.give_to_evaluation()

    def follow_modes(self) -> None:
        """For a job that evaluates without eval(), which the fast path would not notice."""
        if not self._follows_modes and not self.compiled:
            self._follows_modes = True
            for owner, name in (
                (torch.no_grad, "__enter__"),
                (getattr(torch, "inference_mode", torch.no_grad), "__enter__"),
                (torch.set_grad_enabled, "__enter__"),
                (torch.nn.Module, "train"),
            ):
                self._hooks.patch("forward", owner, name, self._before_mode)

    def _before_mode(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        if not (self._loop.in_detail or self._rollouts.are_in_every_step):
            self.arm()

    def _end_evaluation(self) -> None:
        if self._loop.evaluation.open:
            self._loaders.give_to_evaluation(ending=True)
            self._loop.evaluation.close()
            POST_HOOKS.pop(HOOK_ID, None)
        self._evaluated = None
        self._maybe_training_ns = 0

    def _count_batch(self, module: Any, args: Args) -> None:
        watch = self._watch
        self._calls_counted += 1
        if self._calls_counted == 1 and self._calls and watch.steps <= WARM_UP_STEPS:
            watch.note_training_call(takes_batch=True)
        if self.skip_next_batch or self._loaders.gave_tensors or torch._C._get_tracing_state():
            self.skip_next_batch = False
            self.disarm()
            return
        counts = self._counter.count(args, None)
        if not counts.samples and self._calls_counted < MOST_CALLS_WITHOUT_TENSORS:
            return  # Called with keywords, which a global hook does not get. Try a submodule.
        if is_single_sample(args):
            if watch.steps < WARM_UP_STEPS:
                # The loop may call the model once a sample. Count the calls during warm-up.
                self._looped, self._loop_calls = id(module), 1
                return
            if self._loop_calls > 1:
                counts = Counts(self._loop_calls if args[0].dim() else 0)
        shape: Any = next((each.shape for _, each in leaves_of(args)), ())
        if len(shape) > 1 and counts.samples == shape[0]:
            counts.samples = shape[self._batch_axis or 0]
            if self._batch_axis is None and watch.steps < WARM_UP_STEPS:
                self._awaited = shape
        watch.forwarded.add(counts)
        self.disarm() if self._awaited is None else self._find_batch_axis(module, args)

    def _find_batch_axis(self, module: Any, args: Args) -> None:
        """Recurrent and attention layers say which axis of their input runs over the samples."""
        is_first = getattr(module, "batch_first", None)
        if is_first is None or not (args and torch.is_tensor(args[0]) and args[0].dim() == 3):
            return
        samples, (rows, columns) = args[0].shape[0 if is_first else 1], self._awaited[:2]
        self._batch_axis = int(samples == columns != rows)
        self._watch.forwarded.samples += (columns - rows) * self._batch_axis
        self.disarm()

    def settle(self) -> None:
        """A backward pass has begun, so whatever came just before it was training."""
        self._rollouts.end()
        if self._loop.evaluation.open:
            if self._maybe_training_ns and self._evaluated:
                self._training_flags[self._evaluated] = False
            self._end_evaluation()
        if self.looking:
            self.disarm()
