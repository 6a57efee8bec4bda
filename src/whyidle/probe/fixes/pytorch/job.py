"""The parts of PyTorch's adapter that its fixes work with."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ...adapters.pytorch.engine import EngineState
from ...adapters.pytorch.loaders import Loaders
from ...adapters.pytorch.module_hook import ModuleHook
from ...adapters.pytorch.settings import Settings
from ...adapters.pytorch.updates import Updates
from ...core.inference import Inference
from ...core.patches import Interceptor
from ...plan import Plan

if TYPE_CHECKING:
    from .roots import Roots


class TorchJob(NamedTuple):
    plan: Plan
    inference: Inference
    engine: EngineState
    settings: Settings
    updates: Updates
    loaders: Loaders
    module_hook: ModuleHook
    roots: "Roots"
    empty_cache: Interceptor


def is_stepping(inference: Inference) -> bool:
    """Whether a batch or a call of the model now is a step's, and not an evaluation's."""
    return torch.is_grad_enabled() or inference.is_possible
