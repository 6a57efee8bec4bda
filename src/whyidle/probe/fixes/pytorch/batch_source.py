"""Gives the job each batch of its DataLoaders, with the fixes that are in force.

Trials, `run --apply` and `run --auto` all read through this, so what is proven is what is applied.
"""

import functools
import inspect
import itertools
import zlib
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch.utils.data import DataLoader

from ...adapters.pytorch import private_names
from ...adapters.pytorch.identity import length_of
from ...adapters.pytorch.loaders import KnownLoader, Loaders
from ...core.clock import now_ns
from ...core.fix import FixSet, first_line
from ...core.hooks import RAISED, Args, came_from_signal_handler
from ...core.inference import Inference
from ...core.patches import lasting
from ...core.transparent import wraps
from ...core.watch import Watch
from ...plan import Block, Plan
from .dataset_guard import READS_WATCHED, DatasetGuard
from .epochs import Epoch, Reader, can_copy, copy_of
from .job import is_stepping
from .loading import LABEL, LoaderFix, with_fixes
from .replay_order import ReplayOrder
from .training_loaders import BuiltLoader, TrainingLoaders

REREAD = "The stream was read again up to its place, so samples may have recurred in that epoch."


class _Reading(NamedTuple):
    """How an epoch is being read. When this changes, the epoch gets a new reader."""

    fixes: Tuple[LoaderFix, ...] = ()
    in_replay_order: bool = False
    restarts: int = 0  # That trials have asked for.


class BatchSource:
    def __init__(
        self, watch: Watch, plan: Plan, inference: Inference, fixes: FixSet, loaders: Loaders
    ) -> None:
        self.around_fetch: Callable[[], None] = lambda: None  # Of a batch in the replay order.
        self.is_stepping = functools.partial(is_stepping, inference)
        self._watch, self._plan, self._fix_set, self._loaders = watch, plan, fixes, loaders
        self._built = TrainingLoaders(plan, loaders)
        self._order = ReplayOrder()
        self._restarts = self._seeds_drawn = 0
        self._has_served = False  # A batch to training, in this block.
        self._served: Tuple[LoaderFix, ...] = ()  # The fixes that the latest such batch had.
        # By the fixes: what workers took to give a first batch, and the least they took to end.
        self._start_ns: Dict[Tuple[LoaderFix, ...], int] = {}
        self._stop_ns: Dict[Tuple[LoaderFix, ...], int] = {}

    def install(self) -> None:
        private_names.require("batch source")
        hooks, own_iterator = self._watch.hooks, DataLoader._get_iterator
        names = list(inspect.signature(DataLoader.__init__).parameters)

        def before_init(args: Args, kwargs: Dict[str, Any]) -> Dict[str, Any]:
            return dict(zip(names, args), **kwargs)

        @wraps(own_iterator)
        def get_iterator(loader: Any) -> Any:
            built = self._built.get(loader)
            epoch = built and hooks.is_active and hooks.attempt(LABEL, self._new_epoch, loader)
            if not isinstance(epoch, Epoch):
                return own_iterator(loader)
            epoch._reset(loader)
            return epoch

        hooks.patch(LABEL, DataLoader, "__init__", before_init, self._after_init)
        lasting.replace(DataLoader, "_get_iterator", get_iterator)
        self._loaders.time_fetches(Epoch)
        self._loaders.reads_options = True

    def _fixes(self) -> List[LoaderFix]:
        """Return the loader fixes that are on, and those that have been."""
        return [each for each in self._fix_set.all if isinstance(each, LoaderFix)]

    def _batching_from_start(self) -> List[LoaderFix]:
        return [n for n in self._fixes() if n.is_on and n.is_from_start and n.changes_batches]

    def _after_init(self, arguments: Dict[str, Any], result: Any) -> None:
        if result is RAISED:
            return
        loader, batching = arguments.pop("self"), self._batching_from_start()
        built = self._built.note(loader, arguments, resizes=bool(batching))
        if built.may_be_resized:
            built.set_batching(loader, batching)

    def _new_epoch(self, loader: Any) -> Optional[Epoch]:
        if not can_copy(loader):
            return None
        built, known = self._built.get(loader), self._loaders.known(loader)
        assert built is not None
        epoch = Epoch(
            functools.partial(self._begin_epoch, built, known),
            functools.partial(self._next_batch, built, known),
        )
        self._loaders.note_iterator(known, epoch)
        return epoch

    def _begin_epoch(
        self, built: BuiltLoader, known: KnownLoader, epoch: Epoch, loader: Any
    ) -> None:
        trains = self._watch.hooks.attempt(LABEL, self._before_epoch, built, loader)
        epoch.rewind(loader, bool(trains))
        kept = loader._iterator if isinstance(loader._iterator, Reader) else epoch.reader
        earlier = kept.epoch() if kept else None
        if earlier is not None and earlier is not epoch and not earlier.is_over:
            # The job may be in the middle of that epoch, which must keep its workers.
            earlier.is_superseded = bool(earlier.indices.undelivered)
            earlier.is_over = not earlier.is_superseded
            kept = None if earlier.is_superseded else kept
        epoch.reader = kept
        self._despite_fixes(built, epoch, lambda reading: self._start(built, known, epoch, reading))

    def _before_epoch(self, built: BuiltLoader, loader: Any) -> bool:
        """Get a loader ready for an epoch. Return whether that may be one of training."""
        has_stepped = bool(self._watch.steps.count)
        trains = self.is_stepping() and self._built.may_train_now(loader, built, has_stepped)
        if built.may_be_resized:
            built.set_batching(loader, self._batching_from_start() if trains else [])
        guard = self._guard(built, loader)
        if guard is not None:
            guard.before_epoch(loader)
            self._check_dataset(built, guard, loader)
        return trains

    def _fixes_for(self, built: BuiltLoader, loader: Any) -> List[LoaderFix]:
        if self._built.is_target(built):
            return self._fixes()
        validates = self._built.validates(built) and not (built.guard and built.guard.copying_fault)
        return [fix for fix in self._fixes() if validates and fix.suits_validation(loader)]

    def _guard(self, built: BuiltLoader, loader: Any) -> Optional[DatasetGuard]:
        is_ruled_out = built.guard is not None and built.guard.copying_fault
        if not any(fix.needs_guard for fix in self._fixes_for(built, loader)):
            if is_ruled_out and not self._built.is_target(built):
                return None  # Its guard stays, to rule it out.
            built.guard = None
        elif built.guard is None:
            built.guard = DatasetGuard(loader)
        return built.guard

    def _check_dataset(self, built: BuiltLoader, guard: DatasetGuard, loader: Any) -> None:
        for fix in (each for each in self._fixes_for(built, loader) if each.needs_guard):
            if guard.failure:
                fix.give_up(guard.failure)
            fix.check_dataset(guard, loader.num_workers)

    def _before_batch(self, built: BuiltLoader, epoch: Epoch) -> Optional[DatasetGuard]:
        guard = self._guard(built, epoch.plain)
        if guard is not None:
            guard.is_iterated_twice |= epoch.is_superseded
            guard.before_batch(epoch.plain)
            self._check_dataset(built, guard, epoch.plain)
        return guard

    def _wanted(self, built: BuiltLoader, epoch: Epoch) -> _Reading:
        if LABEL in self._watch.hooks.failed:
            return _Reading()
        order, is_target = self._order, self._built.is_target(built)
        trains = epoch.trains and is_target and self._built.is_like_training(built)
        is_known = order.dataset is None or order.dataset is epoch.plain.dataset
        in_replay_order = order.is_on and trains and (is_known or built.identity["shuffled"])
        # No tuning has checked the dataset of any other loader.
        is_watched = built.guard is not None and built.guard.reads > READS_WATCHED
        fixes = tuple(
            fix
            for fix in self._fixes_for(built, epoch.plain)
            if fix.is_on and fix.is_ready(built.guard) and (is_target or is_watched)
            if not fix.changes_batches or (in_replay_order and not fix.is_from_start)
        )
        return _Reading(fixes, in_replay_order, self._restarts * trains)

    def _despite_fixes(
        self, built: BuiltLoader, epoch: Epoch, action: Callable[[_Reading], Any]
    ) -> Any:
        """Run an action, and again without the fixes if it raises. Then the error is the job's."""
        while True:
            reading = self._wanted(built, epoch)
            try:
                return action(reading)
            except Exception as error:
                in_force = epoch.reader.key.fixes if epoch.reader else reading.fixes
                suspects = [fix for fix in in_force if fix.is_on and fix.changed]
                is_the_jobs = isinstance(error, StopIteration) or epoch.indices.has_failed
                if is_the_jobs or not suspects or came_from_signal_handler(error):
                    raise
                for fix in suspects:
                    fix.give_up("the loader fails with it, with " + first_line(error))
            self._close_reader(epoch)

    def _next_batch(self, built: BuiltLoader, known: KnownLoader, epoch: Epoch) -> Any:
        attempt = self._watch.hooks.attempt
        guard = attempt(LABEL, self._before_batch, built, epoch)
        try:
            batch = self._despite_fixes(built, epoch, lambda n: self._fetch(built, known, epoch, n))
            epoch.delivered += 1
            return batch
        finally:
            if not epoch.is_over:
                epoch.indices.note_delivery()
            if guard is not None:
                attempt(LABEL, guard.after_batch, epoch.plain, epoch.workers > 0)

    def _fetch(self, built: BuiltLoader, known: KnownLoader, epoch: Epoch, wanted: _Reading) -> Any:
        if epoch.is_over:
            raise StopIteration
        is_replayed = wanted.in_replay_order and epoch.delivered != epoch.length
        around = self.around_fetch if is_replayed else bool
        around()
        start_ns = now_ns()
        try:
            if self._needs_new_reader(epoch, wanted):
                self._start(built, known, epoch, wanted)
            assert epoch.reader is not None
            fixes, start_ns = epoch.reader.key.fixes, now_ns()
            batch = next(epoch.reader.iterator)
        except StopIteration:
            epoch.is_over = True
            self._note_stop(epoch, now_ns() - start_ns)
            raise
        finally:
            around()
        if epoch.trains and self._built.is_target(built):
            self._has_served, self._served = True, fixes
            if epoch.reader.starting_ns:
                self._start_ns[fixes] = epoch.reader.starting_ns + now_ns() - start_ns
                epoch.reader.starting_ns = 0
        return batch

    def _needs_new_reader(self, epoch: Epoch, wanted: _Reading) -> bool:
        if epoch.reader is None or epoch.reader.iterator is None:
            return True
        now: _Reading = epoch.reader.key
        if now == wanted or self._plan.is_sandboxed:
            return now != wanted
        differing = set(now.fixes) ^ set(wanted.fixes)
        if all(fix.gave_up and not fix.must_go_at_once for fix in differing):
            return False
        return epoch.can_resume or (epoch.streams and any(fix.gave_up for fix in differing))

    def _start(
        self, built: BuiltLoader, known: KnownLoader, epoch: Epoch, reading: _Reading
    ) -> None:
        """Give an epoch a reader with these fixes, for the batches that it has yet to deliver."""
        loader, most, kept = copy_of(epoch.plain), None, epoch.reader
        is_resumed = epoch.indices.is_under_way
        is_kept = kept and kept.is_persistent and kept.iterator is not None and kept.key == reading
        if not is_kept:
            self._close_reader(epoch)
        is_reordered = reading.in_replay_order and not epoch.streams
        if is_reordered:
            self._order.substitute(loader)
        if reading.fixes:  # So that it is known which batches are left, should a fix give up.
            with_fixes(loader, reading.fixes).in_order = True
        if is_reordered:
            epoch.indices, epoch.length = self._order.indices_for(loader, reading), length_of(epoch)
            most = None if epoch.length is None else max(epoch.length - epoch.delivered, 0)
        self._watch.hooks.attempt(LABEL, self._loaders.note_fixes, known, loader, built.identity)
        reader = epoch.reader = epoch.reader or Reader(loader, reading, bool(reading.fixes))
        epoch.workers, start_ns = loader.num_workers, now_ns()
        is_own_seed = is_resumed and not reading.in_replay_order
        reader.start(epoch, most, self._new_generator() if is_own_seed else loader.generator)
        reader.starting_ns = now_ns() - start_ns
        if reading.fixes:
            reader.outlive_workers()
        job_loader = epoch.job_loader()
        if job_loader is not None and not job_loader.persistent_workers:
            job_loader._iterator = reader if reader.is_persistent else None
        # A trial can let a stream begin again. The user's real run must go on from its place.
        if epoch.streams and epoch.delivered and not self._plan.is_sandboxed:
            self._watch.journal.note(REREAD)
            for _ in itertools.islice(reader.iterator, epoch.delivered):
                pass

    def _new_generator(self) -> Any:
        """Return a generator that seeds new workers differently, and leaves the job's alone."""
        self._seeds_drawn += 1
        seed = zlib.crc32(repr((torch.initial_seed(), self._seeds_drawn)).encode())
        return torch.Generator().manual_seed(seed)

    def _close_reader(self, epoch: Epoch) -> None:
        if epoch.reader is not None:
            start_ns, was_open = now_ns(), epoch.reader.iterator is not None
            epoch.reader.close()
            if was_open:
                self._note_stop(epoch, now_ns() - start_ns)
            epoch.reader = None

    def _note_stop(self, epoch: Epoch, took_ns: int) -> None:
        # Workers that are stopped in the middle of a batch take longer than at an epoch's end.
        if epoch.reader is not None and epoch.trains:
            fixes = epoch.reader.key.fixes
            self._stop_ns[fixes] = min(took_ns, self._stop_ns.get(fixes, took_ns))

    # The rest is for trials.

    def _switched(self) -> Sequence[LoaderFix]:
        return [fix for fix in self._fixes() if fix.is_on and not fix.is_from_start]

    def begin_block(self, block: Block) -> None:
        order, self._has_served = self._order, False
        # The checks and a diagnosis look into workers from their start.
        is_examined = block.replay or (block.diagnosis and self._plan.is_sandboxed)
        self._restarts += bool(is_examined or order.replay)
        order.replay, order.gives_held = block if block.replay else None, False
        known = self._loaders.training
        if known and (block.replay or any(fix.changes_batches for fix in self._switched())):
            order.is_on = True
        repeats = any(fix.needs_repeated_examples for fix in self._fix_set.all)
        if known and repeats and self._plan.is_sandboxed and not order.is_pooled:
            order.is_on = order.is_pooled = True
            self._restarts += 1

    def block_facts(self) -> Dict[str, Any]:
        """Name the fixes that no batch has had, as when the job stores its batches."""
        for loader in self._built.for_validation():
            self._loaders.describe_unused(loader)
        unserved = [
            fix.name
            for fix in self._switched()
            if not fix.reached and (not self._has_served or fix.changes_batches)
        ]
        return {"unswitchable": unserved} if unserved else {}

    @property
    def gives_held(self) -> bool:
        return self._order.gives_held

    def restart_ns(self) -> int:
        """Return what it takes to start and to end an epoch with the latest fixes, if known."""
        return self._start_ns.get(self._served, 0) + self._stop_ns.get(self._served, 0)
