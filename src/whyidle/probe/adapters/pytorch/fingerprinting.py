"""Gives `compare` a PyTorch job's batches, weights, random state and outputs in evaluation."""

import contextlib
import zlib
from typing import Any, Dict, List, Tuple

import torch

from ...core.fingerprints import Fingerprints, Sample
from ...core.hooks import Args, Hooks
from ...core.weak import WeakMap
from .loaders import KnownLoader
from .runtime import PyTorch
from .snapshot import local

OPTIONS = ("lr", "weight_decay")


class Fingerprinting:
    def __init__(self, prints: Fingerprints, runtime: PyTorch, hooks: Hooks) -> None:
        self._prints, self._runtime = prints, runtime
        self._fetched: List[Tuple[KnownLoader, List[Sample]]] = []
        self._sizes, self._is_recurrent = WeakMap(), False
        prints.read_weights, prints.read_draws = self._weights, self._draws
        runtime.forwards.on_evaluated = runtime.model_calls.on_output = self._keep_output
        hooks.patch("precision", torch.autocast, "__init__", self._before_autocast)
        hooks.patch("precision", torch.nn.RNNBase, "__init__", self._before_recurrent)

    def note_batch(self, batch: Any, loader: KnownLoader) -> None:
        if self._prints.is_kept:
            self._fetched.append((loader, self._prints.sample(batch)))

    def before_update(self, optimizer: Any) -> None:
        for name in OPTIONS:
            values = [group.get(name) for group in optimizer.param_groups]
            if all(isinstance(each, (int, float)) for each in values):
                self._prints.options.setdefault(name, max(values))

    def end_call(self) -> None:
        """Keep the batches that were trained on, which only the step's end tells from others."""
        loaders = self._runtime.loaders
        for loader, samples in self._fetched:
            if loader is loaders.training or loaders.trains_from(loader):
                self._prints.keep_batch(samples)
        del self._fetched[:]

    def _keep_output(self, module: Any, output: Any) -> None:
        if self._sizes.get(module) is None:
            weights = (n for n in module.parameters() if not torch.nn.parameter.is_lazy(n))
            self._sizes[module] = sum(each.numel() for each in weights)
        if self._sizes.get(module):
            self._prints.keep_output(output, self._sizes.get(module))

    def _before_autocast(self, args: Args, kwargs: Dict[str, Any]) -> None:
        self._prints.mixes_precision |= bool(kwargs.get("enabled", args[3:4] != (False,)))

    def _before_recurrent(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self._is_recurrent = True

    def _weights(self) -> List[Any]:
        weights = self._runtime.updates.weights() or [self._runtime.weight()]
        weights = [local(each) for each in weights if each is not None]
        if any(each.is_cuda for each in weights):
            # cuDNN's convolutions and recurrent layers use TF32 unless they are told not to.
            uses_cudnn = self._is_recurrent or any(each.dim() > 2 for each in weights)
            self._prints.mixes_precision |= uses_cudnn or _multiplies_in_tf32()
        return weights

    def _draws(self) -> int:
        gpu = self._runtime.settings.gpu
        states = [torch.get_rng_state()]
        states += [] if gpu is None else [torch.cuda.get_rng_state(gpu)]
        return zlib.crc32(b"".join(each.numpy().tobytes() for each in states))


def _multiplies_in_tf32() -> bool:
    with contextlib.suppress(RuntimeError):  # The older setting raises once the newer is used.
        return bool(torch.backends.cuda.matmul.allow_tf32)
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
