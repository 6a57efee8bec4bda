"""Every private name of torch's that the probe uses, by the feature that needs it.

A feature checks its names before it patches anything. If one is gone, the feature is absent.
"""

import importlib
import inspect
from typing import Any, Dict, Optional, Tuple

_LOADER = "torch.utils.data.dataloader:"
_WITH_WORKERS = _LOADER + "_MultiProcessingDataLoaderIter."
_MODULE = "torch.nn.modules.module:"
_FETCH = "torch.utils.data._utils.fetch:"

NEEDS: Dict[str, Tuple[str, ...]] = {
    # It serves backward() and grad() alike, and TorchScript knows those two by identity.
    "backward": ("torch.autograd:_engine_run_backward",),
    "updates by hand": ("torch:Tensor._version",),
    # The public way to add one advances a counter, which shows in the job's pickled models.
    "module hook": (_MODULE + "_global_forward_pre_hooks", _MODULE + "_global_forward_hooks"),
    "loader": (_LOADER + "_BaseDataLoaderIter",),
    "workers": (
        "torch.utils.data._utils.worker:_worker_loop",
        _FETCH + "_MapDatasetFetcher",
        _FETCH + "_IterableDatasetFetcher",
    ),
    "worker queue": (_WITH_WORKERS + "_tasks_outstanding", _WITH_WORKERS + "_data_queue"),
    "batch source": (
        _LOADER + "_BaseDataLoaderIter._reset",
        _LOADER + "_BaseDataLoaderIter._sampler_iter",
        _LOADER + "DataLoader._get_iterator",
        _LOADER + "DataLoader._iterator",
        _WITH_WORKERS + "_shutdown_workers",
        _WITH_WORKERS + "_worker_pids_set",
        "torch._C:_remove_worker_pids",
    ),
    "window": (
        "torch.autograd.profiler:profile._prepare_trace",
        "torch.autograd:_profiler_enabled",
        "torch.autograd:_enable_record_function",
    ),
    "window on any thread": ("torch._C:_profiler._ExperimentalConfig",),
    "compile": (
        "torch._dynamo.convert_frame:_compile",
        "torch._dynamo.eval_frame:OptimizedModule",
        "torch._dynamo.eval_frame:skip_code",
    ),
    # Where `Module.compile` puts its wrapper, which torch leaves out of pickles and copies.
    "model fixes": (_MODULE + "Module._compiled_call_impl", _MODULE + "Module._call_impl"),
    "compile fix": ("torch._dynamo.utils:counters", "torch._functorch:config"),
    "compiled graphs": ("torch._inductor.cudagraph_trees:get_manager",),
    "graph fix": (
        "torch.utils._python_dispatch:TorchDispatchMode",
        _MODULE + "Module._forward_hooks",
        _MODULE + "Module._forward_pre_hooks",
        _MODULE + "Module._backward_hooks",
        _MODULE + "Module._backward_pre_hooks",
    ),
    "argument checks": ("torch.distributions:Distribution._validate_args",),
    "fused optimizer": ("torch:_foreach_add_",),
    "loss scaling": (
        "torch:_foreach_mul_",
        "torch:_foreach_norm",
        "torch:Tensor._values",
        "torch:Tensor._backward_hooks",
        "torch:Tensor._post_accumulate_grad_hooks",
    ),
}


def missing(feature: str) -> Optional[str]:
    """Return the first name that the feature needs and this torch lacks."""
    return next((name for name in NEEDS[feature] if not _exists(name)), None)


def require(feature: str) -> None:
    name = missing(feature)
    if name is not None:
        raise LookupError("torch has no " + name.replace(":", "."))


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    *holders, last = path.split(".")
    try:
        owner: Any = importlib.import_module(module)
        for holder in holders:
            owner = getattr(owner, holder)
        if hasattr(owner, last):
            return True
        if not holders:
            return bool(importlib.import_module("%s.%s" % (module, last)))
    except (ImportError, AttributeError):
        return False
    # An attribute that only instances have is named in the class's methods.
    codes = [inspect.unwrap(n).__code__ for n in vars(owner).values() if inspect.isfunction(n)]
    return any(last in code.co_names or last in code.co_consts for code in codes)
