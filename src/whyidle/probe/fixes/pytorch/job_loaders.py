"""Gives the job's own DataLoaders the options that the fixes call for, and takes them back.

A fix that changes batches is made as the loader is built, since the job may ask for its length.
The others are made as an epoch begins, so that a trainer that rebuilds the loader copies none.
"""

import inspect
from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...adapters.pytorch.identity import Identities, Identity, length_of, options_of, sampler_of
from ...core import patches
from ...core.clock import now_ns
from ...core.fix import first_line
from ...core.hooks import came_from_signal_handler
from ...core.transparent import wraps
from ...core.weak import WeakMap
from . import epochs
from .dataset_guard import DatasetGuard
from .loading import Attributes, LoaderFix

Fixes = Sequence[Tuple[str, LoaderFix]]
LABEL = "loader fixes"
REREAD = "The stream was read again up to its place, so samples may have recurred in that epoch."
SIZE_MARGIN = 0.1  # The training sets of several folds differ a little.


class _Built:
    """One of the job's loaders."""

    def __init__(self, identity: Identity, may_train: bool) -> None:
        self.identity = identity
        self.may_train = may_train
        self.own: Attributes = {}  # The job's values of the attributes that fixes have changed.
        self.fixes: Fixes = []
        self.guard: Optional[DatasetGuard] = None
        self.is_starting = False


class _Epoch:
    def __init__(self, loader: Any, built: _Built) -> None:
        self.built, self.fixes = built, built.fixes
        self.is_superseded = False
        # The job may drop its loader before the epoch is over.
        own = {name: value for name, value in built.own.items() if not name.startswith("batch_")}
        self.plain_loader = epochs.copy_of(loader, **own)


class JobLoaders:
    def __init__(self, loop: Any) -> None:
        self.restart_ns = 0  # What the latest change of workers within an epoch took.
        self._loop = loop
        self._loaders = loop.runtime.loaders
        self._identities = Identities()
        self._built = WeakMap()
        self._first_candidate: Any = None
        self._construct = DataLoader.__init__

    def install(self) -> None:
        self._epochs = epochs.Epochs()
        self._loaders.read_options = self._options_of
        names = list(inspect.signature(self._construct).parameters)[1:]

        @wraps(self._construct)
        def build(loader: Any, *args: Any, **kwargs: Any) -> None:
            self._construct(loader, *args, **kwargs)
            self._loop.hooks.attempt(LABEL, self._note, loader, dict(zip(names, args), **kwargs))

        patches.replace(DataLoader, "__init__", build)
        # A subclass may make its iterator without the first of these.
        for name in ("__iter__", "_get_iterator"):
            patches.replace(DataLoader, name, self._around_iter(getattr(DataLoader, name)))
        base = epochs.ANY_ITERATOR
        patches.replace(base, "__next__", self._around_next(base.__next__))

    def _options_of(self, loader: Any) -> Any:
        built = self._built.get(loader)
        return options_of(loader, built and built.identity)

    def build(self, arguments: Dict[str, Any], fixes: Fixes) -> Any:
        """Return a new loader with these fixes, which the job does not own."""
        loader = object.__new__(DataLoader)
        self._construct(loader, **arguments)
        vars(loader).update(self._changes(loader, fixes))
        return loader

    def _changes(self, loader: Any, fixes: Fixes) -> Attributes:
        own = vars(loader)
        attributes = dict(own)
        for name, fix in fixes:
            fix.reached = True
            fix.changed |= bool(self._loop.hooks.attempt(name, fix.rebind, attributes))
        return {
            name: value for name, value in attributes.items() if own.get(name, value) is not value
        }

    def _set_fixes(self, loader: Any, built: _Built, fixes: Fixes) -> None:
        vars(loader).update(built.own)
        changes = self._changes(loader, fixes)
        built.own, built.fixes = {name: vars(loader)[name] for name in changes}, fixes
        vars(loader).update(changes)

    def _fixes(self) -> Fixes:
        """Those that are on, and those that were."""
        return [each for each in self._loop.fixes.installed() if isinstance(each[1], LoaderFix)]

    def _wanted(self, built: _Built, is_training: bool) -> Fixes:
        loop = self._loop
        return [
            (name, fix)
            for name, fix in (self._fixes() if self._reaches(built) else ())
            if fix.is_on and fix.is_ready(built.guard)
            # In a trial, the stand-in makes the fixes that are switched.
            if loop.trial is None or name in loop.plan.fixes
            if is_training or not fix.changes_batches
        ]

    def _reaches(self, built: _Built) -> bool:
        loop, training = self._loop, self._loaders.training_options()
        if loop.plan.loader is None and not loop.plan.fixes:
            return bool(training and training.identity == built.identity)
        return loop.plan.loader in (None, built.identity)

    def _guard(self, built: _Built, loader: Any) -> Optional[DatasetGuard]:
        if not (self._reaches(built) and any(fix.needs_guard for _, fix in self._fixes())):
            built.guard = None
        elif built.guard is None:
            built.guard = DatasetGuard(loader)
        return built.guard

    def _note(self, loader: Any, arguments: Dict[str, Any]) -> None:
        identity, sampler = self._identities.note(arguments), sampler_of(arguments)
        built = self._built[loader] = _Built(identity, may_train=False)
        shuffles = identity["shuffled"] and getattr(sampler, "shuffle", True)
        is_wanted = any(fix.changes_batches for _, fix in self._fixes()) and self._reaches(built)
        if is_wanted and (shuffles or self._loop.plan.loader):
            # Validation loaders may shuffle too, and come from the same line, but they come later.
            drawn_from = getattr(sampler, "indices", loader.dataset)
            candidate = (
                identity,
                isinstance(drawn_from, IterableDataset) or length_of(drawn_from),
            )
            self._first_candidate = self._first_candidate or candidate
            built.may_train = _are_alike(self._first_candidate, candidate)
        wanted = self._wanted(built, built.may_train)
        for _, fix in wanted:
            fix.note_line()
        self._set_fixes(loader, built, [each for each in wanted if each[1].changes_batches])

    def _may_train_now(self, loader: Any) -> bool:
        if self._loaders.trains_from(loader) and torch.is_grad_enabled():
            return True
        training, own = self._loaders.training_options(), self._options_of(loader)
        is_other = training and not _are_alike(
            (training.identity, training.examples), (own.identity, own.examples)
        )
        return not (is_other and self._loop.watch.steps) and self._loop.runtime.is_stepping()

    def _check_dataset(self, guard: DatasetGuard, built: _Built, loader: Any) -> None:
        own_workers = built.own.get("num_workers", loader.num_workers)
        for _, fix in self._fixes():
            if guard.failure and fix.needs_guard:
                fix.give_up(guard.failure)
            fix.check_dataset(guard, own_workers)

    def _before_epoch(self, loader: Any, built: _Built) -> None:
        guard = self._guard(built, loader)
        if guard is not None:
            guard.before_epoch(loader)
            self._check_dataset(guard, built, loader)
        wanted = self._wanted(built, built.may_train and self._may_train_now(loader))
        kept = getattr(loader, "_iterator", None)
        if kept is not None and "persistent_workers" in built.own and not epochs.is_over(kept):
            # torch would start it afresh, and the job may be in the middle of it.
            vars(kept)[epochs.STATE].is_superseded, loader._iterator = True, None
        if wanted != built.fixes or (kept is not None and not kept._persistent_workers):
            loader._iterator = None
            self._set_fixes(loader, built, wanted)
            self._loaders.note_options(loader)

    def _around_iter(self, original: Any) -> Any:
        attempt = self._loop.hooks.attempt

        @wraps(original)
        def begin_epoch(loader: Any) -> Any:
            built = self._built.get(loader)
            if built is None or built.is_starting:
                return original(loader)
            attempt(LABEL, self._before_epoch, loader, built)
            generators = [each for each in (torch.default_generator, loader.generator) if each]
            states = [each.get_state() for each in generators] if built.own else []
            built.is_starting = True
            try:
                iterator = original(loader)
            except Exception as error:
                if not self._give_up(built.fixes, error):
                    raise
                iterator = None
            finally:
                built.is_starting = False
            if iterator is None:
                for generator, state in zip(generators, states):
                    generator.set_state(state)
                return begin_epoch(loader)
            if isinstance(iterator, epochs.ANY_ITERATOR):
                vars(iterator)[epochs.STATE] = _Epoch(loader, built)
                if "num_workers" in built.own:
                    attempt(LABEL, epochs.outlive_workers, iterator)
            return iterator

        return begin_epoch

    def _give_up(self, fixes: Fixes, error: Exception) -> bool:
        """Switch off the fixes that may have caused an error. Return False if there are none."""
        suspects = [
            fix for _, fix in fixes if fix.is_on and fix.changed and not fix.changes_batches
        ]
        if isinstance(error, StopIteration) or came_from_signal_handler(error):
            return False
        for fix in suspects:
            fix.give_up("the loader fails with it, with " + first_line(error))
        return bool(suspects) and LABEL not in self._loop.hooks.failed

    def _before_batch(self, epoch: _Epoch) -> Optional[DatasetGuard]:
        guard = self._guard(epoch.built, epoch.plain_loader)
        if guard is not None:
            guard.is_iterated_twice |= epoch.is_superseded
            guard.before_batch(epoch.plain_loader)
            self._check_dataset(guard, epoch.built, epoch.plain_loader)
        return guard

    def _follow_fixes(self, iterator: Any, epoch: _Epoch) -> bool:
        """Restart the iterator if a fix has gone on or off since. Return whether it did."""
        plain, was = epoch.plain_loader, _within_epoch(epoch.fixes)
        # The rest of the epoch keeps its batches, which the sampler has begun to draw.
        wanted = self._wanted(epoch.built, is_training=False)
        if _within_epoch(wanted) == was or self._loop.runtime.stand_in.is_running:
            return False
        # A stream would have to be read again up to its place.
        is_dear = isinstance(plain.dataset, IterableDataset) and not any(n.gave_up for n in was)
        if is_dear or not epochs.can_restart(iterator):
            return False
        if isinstance(plain.dataset, IterableDataset) and iterator._num_yielded:
            self._loop.watch.journal.note(REREAD)
        epoch.fixes, loader = wanted, epochs.copy_of(plain, **self._changes(plain, wanted))
        self._loaders.note_options(loader, iterator)
        self._loop.window.close()
        self._epochs.restart(iterator, loader)
        if wanted:
            epochs.outlive_workers(iterator)
        return True

    def _around_next(self, original: Any) -> Any:
        attempt = self._loop.hooks.attempt

        @wraps(original, self._loop.hooks.is_compiling)
        def next_batch(iterator: Any) -> Any:
            epoch = vars(iterator).get(epochs.STATE)
            guard = epoch and attempt(LABEL, self._before_batch, epoch)
            try:
                return fetch(iterator, epoch) if epoch else original(iterator)
            finally:
                self._epochs.note_delivery(iterator)
                if guard is not None:
                    attempt(
                        LABEL,
                        guard.after_batch,
                        epoch.plain_loader,
                        self._loaders.has_workers(iterator),
                    )

        def fetch(iterator: Any, epoch: _Epoch) -> Any:
            try:
                start_ns = now_ns()
                restarted, batch = self._follow_fixes(iterator, epoch), original(iterator)
                self.restart_ns = now_ns() - start_ns if restarted else self.restart_ns
                return batch
            except Exception as error:
                is_served = self._loop.runtime.stand_in.is_running and self._reaches(epoch.built)
                if not self._give_up(self._fixes() if is_served else epoch.fixes, error):
                    raise
            self._follow_fixes(iterator, epoch)
            return original(iterator)  # If this raises too, the error is the job's own.

        return next_batch


def _are_alike(first: Tuple[Any, Any], second: Tuple[Any, Any]) -> bool:
    """Each is a loader's identity, and how many examples it draws from."""
    margin = SIZE_MARGIN * (first[1] or 0)
    return bool(first[0] == second[0] and abs((first[1] or 0) - (second[1] or 0)) <= margin)


def _within_epoch(fixes: Fixes) -> List[LoaderFix]:
    return [fix for name, fix in fixes if not fix.changes_batches and name != "persistent_workers"]
