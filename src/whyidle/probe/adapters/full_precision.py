"""Holds 16-bit arithmetic and TF32 off, since their rounding can hide a fault from `compare`."""

import os
from typing import Any

from ..core.imports import after_import
from ..core.patches import lasting
from ..core.transparent import wraps


def install() -> None:
    # The first overrides whatever a job asks of cuBLAS and cuDNN.
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="highest")
    after_import("torch", _disable_autocast)
    after_import("torch", _widen_types)
    after_import("keras", _ignore_policies)
    after_import("tensorflow.python.framework.config", _disable_tf32)


def _disable_autocast(torch: Any) -> None:
    original = torch.autocast.__init__

    @wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        if len(args) > 3:
            original(*args[:3], False, *args[4:], **kwargs)
        else:
            original(*args, **dict(kwargs, enabled=False))

    lasting.replace(torch.autocast, "__init__", initialize)


def _widen_types(torch: Any) -> None:
    """Give the job 32 bits wherever it asks for 16, in a cast or in a new tensor."""
    if not hasattr(getattr(torch, "overrides", None), "TorchFunctionMode"):  # From torch 1.12.
        return
    tensor, set_default = torch.Tensor, torch.set_default_dtype

    def widened(value: Any) -> Any:
        return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if function in (tensor.half, tensor.bfloat16):
                function = tensor.float
            elif function not in (tensor.view, torch.frombuffer):  # These read stored bytes.
                args, kwargs = map(widened, args), {n: widened(v) for n, v in kwargs.items()}
            return function(*args, **kwargs)

    Widening().__enter__()
    lasting.replace(torch, "set_default_dtype", lambda dtype: set_default(widened(dtype)))


def _ignore_policies(keras: Any) -> None:
    for owner in (getattr(keras, each, None) for each in ("mixed_precision", "config")):
        for name in ("set_global_policy", "set_dtype_policy"):
            if hasattr(owner, name):
                lasting.replace(owner, name, lambda policy: None)


def _disable_tf32(config: Any) -> None:
    if hasattr(config, "enable_tensor_float_32_execution"):  # From TensorFlow 2.4.
        config.enable_tensor_float_32_execution(False)
