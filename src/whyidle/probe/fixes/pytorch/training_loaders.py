"""Works out which of the job's DataLoaders a fix is for, and resizes batches as they are built.

A fix that changes batches from the start is made on the job's own loader, since the job may ask for
its length. Every other fix is made on a copy, so that a trainer that rebuilds the loader gets none.
"""

import weakref
from collections import deque
from typing import Any, Deque, Dict, List, Optional, Sequence, Set, Tuple

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ...adapters.pytorch.identity import Identities, Identity, length_of, options_of, sampler_of
from ...adapters.pytorch.loaders import Loaders
from ...core.weak import WeakMap
from ...plan import Plan
from .dataset_guard import DatasetGuard
from .epochs import copy_of, set_option
from .loading import LoaderFix, with_fixes

SIZE_MARGIN = 0.1  # The training sets of several folds differ a little.
MOST_REMEMBERED = 8
BATCHING_OPTIONS = ("batch_sampler", "batch_size")


class BuiltLoader:
    """What the fixes keep of one of the job's loaders. It must not keep that loader alive."""

    def __init__(self, identity: Identity, kinds: Set[Any]) -> None:
        self.identity, self.kinds = identity, kinds
        self.may_be_resized = False
        self.guard: Optional[DatasetGuard] = None
        self._own: Dict[str, Any] = {}  # The job's values of the options that fixes have changed.
        self._fixes: Sequence[LoaderFix] = ()

    def set_batching(self, loader: Any, fixes: Sequence[LoaderFix]) -> None:
        """Give the job's own loader these fixes, in place of any that it had."""
        if fixes == self._fixes:
            return
        for name, value in self._own.items():
            set_option(loader, name, value)
        self._fixes, self._own = fixes, {name: getattr(loader, name) for name in BATCHING_OPTIONS}
        changed = with_fixes(copy_of(loader), fixes)
        for name in BATCHING_OPTIONS:
            set_option(loader, name, getattr(changed, name))


class TrainingLoaders:
    def __init__(self, plan: Plan, loaders: Loaders) -> None:
        self._plan, self._loaders = plan, loaders
        self._identities = Identities()
        self._built = WeakMap()
        self._first_candidate: Any = None
        self._kinds: Dict[str, Set[Any]] = {}  # By identity.
        self._latest: Deque[Any] = deque(maxlen=MOST_REMEMBERED)  # Weak references.

    def get(self, loader: Any) -> Optional[BuiltLoader]:
        return self._built.get(loader)  # type: ignore[no-any-return]

    def note(self, loader: Any, arguments: Dict[str, Any], resizes: bool) -> BuiltLoader:
        """Note a loader that has just been built, and whether it looks like the training loader."""
        identity, sampler = self._identities.note(arguments), sampler_of(arguments)
        built = self._built[loader] = BuiltLoader(identity, _kinds_of(loader.dataset))
        self._kinds[repr(sorted(identity.items()))] = built.kinds
        self._latest.append(weakref.ref(loader))
        shuffles = identity["shuffled"] and getattr(sampler, "shuffle", True)
        if resizes and self.is_target(built) and (shuffles or self._plan.loader):
            # Validation loaders may shuffle too, and come from the same line, but they come later.
            drawn_from = getattr(sampler, "indices", loader.dataset)
            candidate = identity, isinstance(drawn_from, IterableDataset) or length_of(drawn_from)
            self._first_candidate = self._first_candidate or candidate
            built.may_be_resized = _are_alike(self._first_candidate, candidate)
        return built

    def is_target(self, built: BuiltLoader) -> bool:
        """Whether the fixes are for this loader: the one that was tuned, if the plan names one."""
        # Otherwise a trial's fixes are for the one seen to train, and applied ones for all.
        if self._plan.loader is None and not self._plan.fixes:
            return self.is_like_training(built)
        return self._plan.loader in (None, built.identity)

    def validates(self, built: BuiltLoader) -> bool:
        """Whether this is another loader over the same classes of dataset as the training one."""
        training = self._loaders.training_options()
        own = self._plan.loader or (training and training.identity)
        kinds = self._kinds.get(repr(own and sorted(own.items())))
        return own != built.identity and kinds == built.kinds and None not in built.kinds

    def for_validation(self) -> List[Any]:
        loaders = (each for each in (n() for n in self._latest) if each is not None)
        return [each for each in loaders if self.validates(self._built.get(each))]

    def is_like_training(self, built: BuiltLoader) -> bool:
        training = self._loaders.training_options()
        return bool(training and training.identity == built.identity)

    def may_train_now(self, loader: Any, built: BuiltLoader, has_stepped: bool) -> bool:
        """Whether an epoch that begins now, outside any evaluation, may be one of training."""
        training, own = self._loaders.training_options(), options_of(loader, built.identity)
        if not (training and has_stepped) or self._loaders.trains_from(self._loaders.known(loader)):
            return True
        return _are_alike((training.identity, training.examples), (own.identity, own.examples))


def _kinds_of(dataset: Any) -> Set[Any]:
    """Return the classes that read a dataset's examples, with None for a stream."""
    if isinstance(dataset, (Subset, ConcatDataset)):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        return {kind for each in parts for kind in _kinds_of(each)}
    return {None if isinstance(dataset, IterableDataset) else type(dataset)}


def _are_alike(first: Tuple[Any, Any], second: Tuple[Any, Any]) -> bool:
    """Compare two loaders, each given as its identity and how many examples it draws from."""
    margin = SIZE_MARGIN * (first[1] or 0)
    return bool(first[0] == second[0] and abs((first[1] or 0) - (second[1] or 0)) <= margin)
