"""Replays training inside a running job: from one snapshot, on the same batches and draws."""

import weakref
from typing import Any, Dict, List, Optional

import torch
from torch import nn

from ...core.patches import Patches
from ...core.ranks import place_in_job
from ...core.steps import Steps
from ...core.trial import SNAPSHOT_CALL
from ...fixes.pytorch.loss_scaling import graph_leaves
from ...fixes.pytorch.roots import Roots
from ...plan import Block
from . import generators
from .settings import Settings
from .snapshot import Snapshot
from .updates import Updates

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
PEAK_RATES = ("lr", "initial_lr", "max_lr")  # A scheduler leaves the last two in each group.


class Rewinding:
    def __init__(self, steps: Steps, updates: Updates, settings: Settings, roots: Roots) -> None:
        self.snapshot: Optional[Snapshot] = None
        self.drew = False  # Whether a step took numbers from the generator that also shuffles.
        self.is_settling = True
        self._steps, self._updates, self._settings, self._roots = steps, updates, settings, roots
        self._keeps_snapshot = False
        self._optimizers: Any = weakref.WeakKeyDictionary()  # Their options, such as the rate.
        self._leaves: Dict[int, Any] = {}
        self._options_are_fixed = self._rewinds = self._renews_moments = False
        self._evaluating = Patches()
        self._held: Optional[Snapshot] = None
        self._seed: Optional[int] = None
        self._seeded: Any = None
        self._fetches = self._calls = 0

    def note_loss(self, loss: Any) -> None:
        """Find the trained tensors in the loss's graph, for a job that has no optimizer."""
        is_wanted = self._steps.calls < SNAPSHOT_CALL and not self._optimizers
        if is_wanted and self._keeps_snapshot and loss.grad_fn is not None:
            self._leaves.update(graph_leaves(loss))

    def before_update(self, optimizer: Any) -> None:
        """Give every replay the highest rate known before the first, whatever a scheduler does."""
        groups, kept = optimizer.param_groups, self._optimizers.get(optimizer)
        if self._rewinds:
            for group, options in zip(groups, kept or ()):
                group.update(options)
                if "lr" in options:
                    group["lr"] = max(options.get(name, 0) for name in PEAK_RATES)
        elif kept is None or (not self._options_are_fixed and _rate(groups) > _rate(kept)):
            self._optimizers[optimizer] = [
                {name: value for name, value in group.items() if isinstance(value, (float, tuple))}
                for group in groups
            ]

    def _take_snapshot(self) -> None:
        optimizers, leaves, self._leaves = list(self._optimizers), self._leaves, {}
        groups = [group for each in optimizers for group in each.param_groups]
        weights = [each for group in groups for each in group["params"] if each.requires_grad]
        buffers = [each for root in self._roots.modules() for each in root.buffers()]
        earlier, self.snapshot = self.snapshot.tensors if self.snapshot else [], None
        try:
            self.snapshot = Snapshot(
                [*earlier, *(weights or leaves.values()), *buffers], optimizers
            )
        except (MemoryError, RuntimeError, TypeError, AttributeError):
            self.snapshot = None  # `tune` then starts the job anew where it needs one.

    @property
    def is_exact(self) -> bool:
        """Whether the replay began at the snapshot. An update by hand is undone only at a fetch."""
        return bool(self.snapshot and (self._optimizers or self._fetches))

    def begin_block(self, block: Block) -> None:
        self._keeps_snapshot, self.is_settling = block.keeps_snapshot, True
        self._held = self._seed = self._seeded = None
        self._rewinds = block.replay == "train"
        self._options_are_fixed |= self._rewinds
        self._evaluating.undo()
        if block.moves_snapshot:
            self._take_snapshot()
        if block.replay:
            self.drew, self._fetches, self._calls = False, 0, 0
            self._seed = (1000 * block.first_batch + (place_in_job()[0] or 0)) * 100003
        if block.replay == "continued":  # It is compared with no other run step for step.
            self._reseed(0)
            self._seed = None
        if self.snapshot and block.replay == "held":
            self._held = Snapshot(self.snapshot.tensors)
            self._use_running_statistics()
        elif self.snapshot and (self._rewinds or block.begins_comparison):
            self.snapshot.restore()  # The last fix may have left the weights in any state.
        # Moments that other batches left would hide how large this batch's updates are.
        self._renews_moments = self._rewinds and block.held_examples > 0
        if self.snapshot and self._renews_moments:
            self.snapshot.clear_moments()

    def _use_running_statistics(self) -> None:
        """Normalise as validation does, or a batch's size would show in its loss."""
        for root in self._roots.modules():
            for module in (each for each in root.modules() if isinstance(each, BATCH_NORMS)):
                self._evaluating.assign(module, "training", False)
                self._evaluating.replace(module, "train", lambda mode=True: None)

    def after_call(self) -> None:
        if self._steps.calls == SNAPSHOT_CALL and self._keeps_snapshot:
            self._take_snapshot()
        if self._seed is not None:
            self.drew |= self._seeded is not None and not torch.get_rng_state().equal(self._seeded)
            self._calls += 1
            self._undo_update()
            self._reseed(2 * self._calls)

    def around_fetch(self) -> None:
        """Seed anew around each fetch, since evaluation and new epochs draw numbers too."""
        if self._seed is not None:
            self._fetches += 1
            if not self._optimizers and self._fetches % 2:
                self._updates.keep_update_visible()
                self._undo_update()
            self._reseed(2 * self._fetches + 1)

    def _undo_update(self) -> None:
        """Put the weights back if they are held, or while batches fetched ahead are used up."""
        if self._held:
            self._held.restore()
        elif self.snapshot and self._rewinds and self.is_settling:
            self.snapshot.restore_tensors() if self._renews_moments else self.snapshot.restore()

    def _reseed(self, offset: int) -> None:
        assert self._seed is not None
        seed, gpu = (self._seed + offset) % 2**32, self._settings.gpu
        generators.seed(seed)
        self._seeded = torch.get_rng_state()
        if gpu is not None:
            torch.cuda.default_generators[gpu].manual_seed(seed)


def _rate(groups: List[Dict[str, Any]]) -> float:
    return sum(group["lr"] for group in groups if isinstance(group.get("lr"), float))
