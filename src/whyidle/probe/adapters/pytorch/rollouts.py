"""Follows small calls of a model without gradients, and finds out whether they collect experience.

They do if what the model is given there is new each time, and is later trained on.
"""

import sys
from typing import Any, Callable, Dict, List, Optional, Set

import torch

from ...core import records
from ...core.clock import now_ns
from ...core.hooks import Args
from ...core.sampling import Sampling
from ...core.transparent import PROBE_FOLDER
from ...core.watch import Watch
from .batches import rows_of
from .engine import EngineState
from .loaders import Loaders
from .module_hook import ModuleHook
from .top_level import TopLevelCalls, TopLevelListener

KEPT_CALLS, KEPT_ROWS, KEPT_VALUES = 256, 8, 32
TRAINED_ROWS, TRAINED_CALLS, LEAST_MATCHES = 256, 48, 2
MOST_SITES = 16
MOST_CHECKS = 4
FEWEST_CALLS = 3  # Fewer are part of the step.
MOST_SHORT_TURNS = 8
MOST_CALLS_ELSEWHERE = 32


class Site:
    """A line that makes such calls, with all that leads to it."""

    def __init__(self, stack: int) -> None:
        self.stack = stack
        self.is_experience = False
        self.checks = self.short_turns = self.checked_until = 0
        self.latest_step = -2
        self.layer = 0  # The id of the first one that it reaches.
        self.rows: List[Any] = []
        self.matches: Set[int] = set()
        self.first_keys: List[int] = []  # Of an earlier turn that was trained on.

    @property
    def is_open(self) -> bool:
        return not self.is_experience and self.checks < MOST_CHECKS

    @property
    def is_in_every_step(self) -> bool:
        """As where an off-policy loop acts. Its replay buffer may be too large to show a match."""
        return self.short_turns >= MOST_SHORT_TURNS


class Rollouts(TopLevelListener):
    def __init__(
        self,
        watch: Watch,
        sampling: Sampling,
        engine: EngineState,
        hook: ModuleHook,
        top_level: TopLevelCalls,
        loaders: Loaders,
    ) -> None:
        # For the call that ends a run of small ones, and for a line that may collect experience.
        self.on_other_call: Callable[[Any, Args], None] = lambda module, args: None
        self.on_suspicion: Callable[[], None] = lambda: None
        self._watch, self._sampling, self._engine = watch, sampling, engine
        self._hook, self._top_level, self._loaders = hook, top_level, loaders
        self.reset()

    def reset(self) -> None:
        self._watch_layers(False)
        self.site: Optional[Site] = None  # While its calls go on.
        self._sites: Dict[int, Site] = {}
        self._keeping: Optional[Site] = None
        self._trained: List[Any] = []

    @property
    def are_in_every_step(self) -> bool:
        turns = [each.short_turns for each in self._sites.values() if each.is_experience]
        return min(turns, default=0) >= MOST_SHORT_TURNS

    def _site_of_call(self) -> Optional[Site]:
        frame: Any = sys._getframe(1)
        ours = (PROBE_FOLDER, *self._watch.process.framework_folders)
        while frame.f_back and frame.f_code.co_filename.startswith(ours):
            frame = frame.f_back
        stack = self._watch.stacks.capture(frame)
        if stack not in self._sites and len(self._sites) < MOST_SITES:
            self._sites[stack] = Site(stack)
        return self._sites.get(stack)

    def _has_evaluation_loader(self) -> bool:
        return any(not known.trains for known, _ in self._loaders.pending)

    def before_training(self, module: Any, args: Args) -> None:
        is_wanted = self._watch.steps.count < KEPT_CALLS and self._loaders.training is None
        if is_wanted and not self._loaders.pending:
            self._keep_rows(self._site_of_call(), module, args)

    def begin(self, module: Any, args: Args) -> bool:
        """Begin to follow this call without gradients, if it is small. Return whether it is."""
        if not 0 < rows_of(args) < self._watch.steps.batch_size or self._has_evaluation_loader():
            return False
        site = self._site_of_call()
        if site is None or not (site.is_open or site.is_experience or site.is_in_every_step):
            return False
        self._open(site, module, now_ns())
        self._top_level.listen(self, module, args)
        return True

    def _open(self, site: Site, policy: Any, start_ns: int) -> None:
        watch = self._watch
        self.site, self._is_in_eval_mode = site, not policy.training
        self._start_ns = self._end_ns = start_ns
        self._claimed_ns = watch.spans.claimed_ns
        self._calls = self._frames = self._policy_ns = self._calls_elsewhere = 0
        watch.spans.announce_pause()

    def before(self, module: Any, args: Args) -> None:
        rows = rows_of(args)
        if (
            torch.is_grad_enabled()
            or rows >= self._watch.steps.batch_size
            or self._has_evaluation_loader()
        ):
            self.end()
            return self.on_other_call(module, args)
        site = self._site_of_call()
        if site is not self.site:  # Such as a critic's call, or an evaluation between two of them.
            self._calls_elsewhere += 1
            is_over = self._calls_elsewhere > MOST_CALLS_ELSEWHERE
            if site is not None and (is_over or site.is_experience):
                self._open(site, module, self._claim())
        if site is not None and site is self.site:
            self._calls, self._frames, self._calls_elsewhere = (
                self._calls + 1,
                self._frames + rows,
                0,
            )
            self._keep_rows(site, module, args)
            if self._calls == FEWEST_CALLS and site.is_experience and site.checks < MOST_CHECKS:
                site.checks += 1
                self._sampling.sample_closely()
        self._call_start_ns = now_ns()
        return None

    def after(self, module: Any, result: Any) -> None:
        end_ns = now_ns()
        if self._calls_elsewhere < FEWEST_CALLS:
            self._end_ns, self._policy_ns = end_ns, self._policy_ns + end_ns - self._call_start_ns

    def end(self) -> None:
        if self.site is not None:
            top_level, is_lasting = self._top_level, self.site.is_experience
            self._claim()
            self.site = None
            top_level.pause() if is_lasting else top_level.stop()
            self.check_next_batches()

    def _claim(self) -> int:
        """Charge the latest run of policy calls to rollout time, and return its end."""
        watch, site, end_ns = self._watch, self.site, self._end_ns
        assert site is not None
        is_repeated, site.latest_step = site.latest_step == watch.steps.count - 1, watch.steps.count
        site.short_turns = site.short_turns + 1 if self._calls < FEWEST_CALLS else 0
        if site.is_experience:
            if site.short_turns:
                return end_ns
            # The environment also steps after the last call.
            between_ns = (end_ns - self._start_ns - self._policy_ns) // (self._calls - 1)
            end_ns = min(end_ns + between_ns, now_ns())
        elif is_repeated and (site.short_turns or not self._is_in_eval_mode):
            return end_ns
        own_ns = max(end_ns - self._start_ns - (watch.spans.claimed_ns - self._claimed_ns), 1)
        watch.spans.claim("evaluation", self._start_ns, end_ns, own_ns, site.stack)
        watch.journal.write(records.Rollout(end_ns, self._calls, self._frames, self._policy_ns))
        return end_ns

    # What the first layer is given, since a policy may scale or encode its observations.

    def _keep_rows(self, site: Optional[Site], module: Any, args: Args) -> None:
        if site is not None and site.is_open and len(site.rows) < KEPT_CALLS:
            self._keeping = site
            self._watch_layers(True)
            self._note_layer(module, args)

    def check_next_batches(self) -> None:
        self._keeping, self._trained = None, []
        self._watch_layers(False)
        for site in self._sites_to_check():
            site.checked_until = site.checked_until or self._watch.steps.count + TRAINED_CALLS
            self._watch_layers(True)

    def _sites_to_check(self) -> List[Site]:
        return [n for n in self._sites.values() if n.is_open and len(n.rows) >= FEWEST_CALLS]

    def _watch_layers(self, is_on: bool) -> None:
        self.watches_layers, listeners = is_on, self._hook.before
        listeners.add("rollouts", self._note_layer) if is_on else listeners.discard(
            self._note_layer
        )

    def _note_layer(self, module: Any, args: Args) -> None:
        is_layer = args and not list(module.children()) and list(module.parameters())
        if not (
            is_layer and type(args[0]) is torch.Tensor and self._watch.spans.is_training_thread()
        ):
            return
        if self._engine.is_capturing or args[0].layout is not torch.strided:
            return
        site = self._keeping
        if site is not None and not torch.is_grad_enabled():
            site.layer = site.layer or id(module)
            if site.layer == id(module):
                site.rows.append(_some_rows(args[0], KEPT_ROWS))
                self._keeping = None
                self._watch_layers(False)
        elif torch.is_grad_enabled():
            checked = [each for each in self._sites.values() if each.is_open and each.rows]
            if any(each.layer == id(module) for each in checked):
                self._trained.append(_some_rows(args[0], TRAINED_ROWS))

    def after_update(self) -> None:
        """Compare the rows kept with those trained on. All are read here, since a GPU must sync."""
        self.end()
        if not self.watches_layers:
            return
        trained, self._trained = set(_keys(self._trained)), []
        for site in self._sites_to_check():
            self._check(site, trained, self._watch.steps.count >= site.checked_until)
        if not self._sites_to_check():
            self._watch_layers(False)

    def _check(self, site: Site, trained: Set[int], is_last: bool) -> None:
        site.rows = [each.cpu() for each in site.rows]
        keys = _keys(site.rows)
        site.matches |= trained.intersection(keys)
        if len(site.matches) < LEAST_MATCHES and not is_last:
            return
        # An evaluation on the training set is trained on too, but gives the same rows each time.
        if len(site.matches) >= LEAST_MATCHES and site.first_keys[:8] not in ([], keys[:8]):
            site.is_experience, site.checks = True, 0
            self._watch.journal.write(records.Experience(site.stack))
        elif len(site.matches) >= LEAST_MATCHES:
            site.first_keys = keys
            self.on_suspicion()
        site.checks, site.rows, site.matches = site.checks + 1, [], set()
        site.checked_until = 0


def _some_rows(values: Any, count: int) -> Any:
    """Copy a few values of the first rows. An image is one row, and a sequence has many."""
    values = values.detach()
    rows = values.flatten(1) if values.dim() > 3 else values.reshape(-1, *values.shape[-1:] or [1])
    return rows[:count, :: rows.shape[1] // KEPT_VALUES | 1].to(torch.float32, copy=True)


def _keys(parts: List[Any]) -> List[int]:
    return [hash(tuple(row)) for part in parts for row in part.tolist()]
