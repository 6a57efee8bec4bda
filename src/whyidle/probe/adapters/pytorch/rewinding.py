"""Replays training inside a running job: from one snapshot, on the same batches and draws."""

import weakref
from typing import Any, Dict, List, Optional

import torch

from ...core.ranks import place_in_job
from ...core.trial import SNAPSHOT_CALL
from ...fixes.pytorch.loss_scaling import graph_leaves
from . import generators
from .snapshot import Snapshot


class Rewinding:
    def __init__(self, loop: Any, runtime: Any) -> None:
        self.snapshot: Optional[Snapshot] = None
        self.drew = False  # Whether a step took numbers from the generator that also shuffles.
        self._loop = loop
        self._runtime = runtime
        self._optimizers: Any = weakref.WeakKeyDictionary()  # Their options, such as the rate.
        self._leaves: Dict[int, Any] = {}
        self._options_are_fixed = False
        self._held: Optional[Snapshot] = None
        self._seed: Optional[int] = None
        self._seeded: Any = None
        self._fetches = self._calls = 0

    def note_loss(self, loss: Any) -> None:
        """Without an optimizer, only the graph tells which tensors are trained."""
        is_wanted = self._loop.training_calls < SNAPSHOT_CALL and not self._optimizers
        if is_wanted and self._loop.trial.block["keeps_snapshot"] and loss.grad_fn is not None:
            self._leaves.update(graph_leaves(loss))

    def before_update(self, optimizer: Any) -> None:
        """A scheduler moves on between replays, so all of them use the highest rate seen before."""
        groups, kept = optimizer.param_groups, self._optimizers.get(optimizer)
        if self._seed is not None:
            for group, options in zip(groups, kept or ()):
                group.update(options)
        elif kept is None or (not self._options_are_fixed and _rate(groups) > _rate(kept)):
            self._optimizers[optimizer] = [
                {name: value for name, value in group.items() if isinstance(value, (float, tuple))}
                for group in groups
            ]

    def _take_snapshot(self) -> None:
        optimizers, leaves, self._leaves = list(self._optimizers), self._leaves, {}
        groups = [group for each in optimizers for group in each.param_groups]
        weights = [each for group in groups for each in group["params"] if each.requires_grad]
        buffers = [each for root in self._runtime.roots.modules() for each in root.buffers()]
        try:
            self.snapshot = Snapshot([*(weights or leaves.values()), *buffers], optimizers)
        except (MemoryError, RuntimeError, TypeError, AttributeError):
            self.snapshot = None  # `tune` then starts the job anew where it needs one.

    @property
    def is_exact(self) -> bool:
        """An update by hand shows only after the next forward pass, too late to be undone."""
        return bool(self.snapshot and (self._optimizers or self._runtime.stand_in.is_running))

    def begin_block(self, block: Dict[str, Any]) -> None:
        self._held = self._seed = self._seeded = None
        if block["replay"]:
            self._options_are_fixed, self.drew, self._fetches, self._calls = True, False, 0, 0
            self._seed = (1000 * block["first_batch"] + (place_in_job()[0] or 0)) * 100003
        if self.snapshot and block["replay"] == "held":
            self._held = Snapshot(self.snapshot.tensors)
        elif self.snapshot and (block["replay"] or block["begins_comparison"]):
            self.snapshot.restore()  # The last fix may have left the weights in any state.

    def after_call(self) -> None:
        if self._loop.training_calls == SNAPSHOT_CALL and self._loop.trial.block["keeps_snapshot"]:
            self._take_snapshot()
        if self._seed is not None:
            self.drew |= self._seeded is not None and not torch.get_rng_state().equal(self._seeded)
            self._calls += 1
            self._undo_update()
            self._reseed(2 * self._calls)

    def around_fetch(self) -> None:
        """Evaluation and new epochs draw numbers too, and come at other steps in each replay."""
        if self._seed is not None:
            self._fetches += 1
            if not self._optimizers and self._fetches % 2:
                self._runtime.updates.keep_update_visible()
                self._undo_update()
            self._reseed(2 * self._fetches + 1)

    def _undo_update(self) -> None:
        """While it settles, a replay uses up the batches that a trainer had fetched ahead."""
        if self._held:
            self._held.restore()
        elif self.snapshot and self._loop.trial.is_settling:
            self.snapshot.restore()

    def _reseed(self, offset: int) -> None:
        assert self._seed is not None
        seed, gpu = (self._seed + offset) % 2**32, self._runtime.settings.gpu
        generators.seed(seed)
        self._seeded = torch.get_rng_state()
        if gpu is not None:
            torch.cuda.default_generators[gpu].manual_seed(seed)


def _rate(groups: List[Dict[str, Any]]) -> float:
    return sum(group["lr"] for group in groups if isinstance(group.get("lr"), float))
