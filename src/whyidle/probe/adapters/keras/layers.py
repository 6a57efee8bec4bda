"""Notes the layer settings that rule out cuDNN, and the sizes that suit Tensor Cores badly."""

import weakref
from typing import Any, Dict, List, Tuple

from ...core.hooks import RAISED, Args
from ...core.readings import Readings
from ...core.watch import Watch
from .names import all_layers

# What each setting must be for the fused kernel to be used.
NEEDED = (
    ("recurrent_dropout", 0),
    ("activation", "tanh"),
    ("recurrent_activation", "sigmoid"),
    ("unroll", False),
    ("use_bias", True),
    ("reset_after", True),
)
MOST_LAYERS = 64
MOST_SIZES = 6


class Layers:
    def __init__(self, watch: Watch, readings: Readings) -> None:
        self._watch, self._facts = watch, readings.facts
        self._slow: List[Tuple[Any, Dict[str, Any]]] = []

    def install(self, layers: Any) -> None:
        for name in ("LSTM", "GRU"):
            # Before 2.6 the public classes derive from those that this module has.
            base = getattr(layers, name + "V2", None) or getattr(layers, name)
            self._watch.hooks.patch("layers", base, "__init__", self._before, self._after)

    def _before(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        return args[0]

    def _after(self, layer: Any, result: Any) -> None:
        # In early versions these classes never use cuDNN, whatever their settings.
        has_fast_path = any("cudnn" in name or "gpu_kernel" in name for name in vars(layer))
        settings = _obstacles(layer) if has_fast_path and result is not RAISED else []
        if settings:
            facts = {"name": layer.name, "kind": type(layer).__name__, "settings": settings}
            facts["built_at"] = self._watch.stacks.here()
            self._slow = [*self._slow[-MOST_LAYERS:], (weakref.ref(layer), facts)]
            self._facts["slow_layers"] = [facts for _, facts in self._slow]

    def read(self, model: Any) -> None:
        """Note the slow layers and the awkward sizes of the model that is about to train."""
        layers = all_layers(model)
        own = set(map(id, layers))
        self._facts["slow_layers"] = [facts for ref, facts in self._slow if id(ref()) in own]
        sizes = [
            "%s %s=%d" % (layer.name, name, getattr(layer, name))
            for layer in layers
            for name in ("units", "filters", "output_dim")
            if type(getattr(layer, name, None)) is int and getattr(layer, name) % 8
            if getattr(layer, name) > 8 and not type(layer).__name__.endswith("Cell")
        ]
        self._facts["unaligned_sizes"] = sizes[:MOST_SIZES]


def _obstacles(layer: Any) -> List[str]:
    found = []
    for name, needed in NEEDED:
        value = getattr(layer, name, needed)
        value = getattr(value, "__name__", value)
        if value != needed:
            found.append("%s=%r" % (name, value))
    return found + ["use_cudnn=False"] * (getattr(layer, "use_cudnn", None) is False)
