"""Reads the settings that rules ask about, live, since any library may change them."""

import os
from typing import Any, Dict, List, Optional, Tuple

import torch

from ...core.hooks import Args
from ...core.readings import Readings
from ...core.stacks import NO_STACK
from ...core.watch import Watch

# As transformers and diffusers call it, and as timm does.
CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
MOST_STRAY_ALLOCATIONS = 4


class Settings:
    def __init__(self, watch: Watch, readings: Readings) -> None:
        self._watch, self._readings = watch, readings
        self.reset()

    def reset(self) -> None:
        self.gpu: Optional[int] = None  # That the job trains on. It need not be the current one.
        self._anomaly_detection = False
        self.set_at: Dict[str, int] = {}
        self._replicas = 0
        self._first_allocations: Optional[int] = None
        self.model_facts: Dict[str, bool] = {}

    def note_model(self, model: Any) -> None:
        if not self.model_facts and next(model.parameters(), None) is not None:
            inner = dict(model.named_children()).get("module", model)
            self.model_facts = {
                "checkpointing": bool(checkpointing_flags(model)),
                "unfused_attention": bool(with_unfused_attention(model)),
                "heeds_masks": type(inner).__module__.startswith(("transformers.", "peft.")),
            }

    def install(self) -> None:
        modes = torch.autograd.anomaly_mode
        patch = self._watch.hooks.patch
        patch("settings", torch, "set_num_threads", self._before_threads)
        patch("settings", modes.detect_anomaly, "__enter__", self._before_detection)
        patch("settings", modes.set_detect_anomaly, "__init__", self._before_detection)
        patch("settings", torch.nn.DataParallel, "__init__", self._before_replicas, self._count)

    def _before_threads(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self.set_at["threads"] = self._watch.stacks.here()

    def _before_detection(self, args: Args, kwargs: Dict[str, Any]) -> None:
        if kwargs.get("mode", args[1] if len(args) > 1 else True):
            self.set_at["anomaly_detection"] = self._watch.stacks.here()

    def _before_replicas(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        self.set_at["data_parallel"] = self._watch.stacks.here()
        return args[0]

    def _count(self, module: Any, _result: Any) -> None:
        self._replicas = len(getattr(module, "device_ids", ()))

    def check_backward(self) -> None:
        # As a context manager, anomaly detection is off again by the end of the step.
        detecting = torch.is_anomaly_enabled()
        if detecting != self._anomaly_detection:
            self._anomaly_detection = detecting
            self._readings.read_soon()

    def read(self, weight: Any) -> Dict[str, Any]:
        facts: Dict[str, Any] = {
            **self.model_facts,
            "framework": "torch " + str(torch.__version__),
            "gpu_build": bool(torch.version.cuda or getattr(torch.version, "hip", None)),
            "cuda_build": torch.version.cuda,
            "threads": torch.get_num_threads(),
            "threads_at": self.set_at.get("threads", NO_STACK),
            "anomaly_detection": self._anomaly_detection,
            "anomaly_detection_at": self.set_at.get("anomaly_detection", NO_STACK),
            "data_parallel_gpus": self._replicas,
            "data_parallel_at": self.set_at.get("data_parallel", NO_STACK),
            "device": "cpu" if weight is None else str(weight.device),
        }
        # Any other question would start CUDA in a job that does not use it.
        started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        is_there = weight is not None and weight.is_cuda
        uses_gpu = is_there or (started and self._goes_on_allocating(_gpu_index(weight)))
        self.gpu = _gpu_index(weight) if uses_gpu else None
        return facts if self.gpu is None else {**facts, **self._read_gpu(self.gpu)}

    def _goes_on_allocating(self, gpu: int) -> bool:
        """Whether a job whose weights are on the CPU still computes on a GPU."""
        count = memory_statistics(gpu).get("allocation.all.allocated", 0)
        if self._first_allocations is None:
            self._first_allocations = count
            return count > MOST_STRAY_ALLOCATIONS
        return count > self._first_allocations

    def _read_gpu(self, index: int) -> Dict[str, Any]:
        properties, statistics = torch.cuda.get_device_properties(index), memory_statistics(index)
        return {
            "device": "cuda:%d" % index,
            "device_name": properties.name,
            "device_uuid": _uuid(properties),
            "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            "allocator_retries": statistics.get("num_alloc_retries"),
            "reserved_bytes": statistics.get("reserved_bytes.all.peak"),
            "memory_bytes": properties.total_memory,
        }


def checkpointing_flags(model: Any) -> List[Tuple[Any, str]]:
    """Return each module's attribute that has gradient checkpointing on."""
    flags = ((module, name) for module in model.modules() for name in CHECKPOINTING_FLAGS)
    return [(module, name) for module, name in flags if vars(module).get(name) is True]


def with_unfused_attention(model: Any) -> List[Any]:
    """Return the outermost model of transformers in this one, if SDPA could do its attention."""
    inner = next((n for n in model.modules() if hasattr(type(n), "set_attn_implementation")), None)
    if inner is None or not getattr(inner, "_supports_sdpa", False):
        return []
    # SDPA neither caps the scores nor returns them.
    needs = (
        getattr(inner.config, n, None) for n in ("attn_logit_softcapping", "output_attentions")
    )
    is_eager = getattr(inner.config, "_attn_implementation", None) == "eager"
    return [inner] if is_eager and not any(needs) else []


def memory_statistics(gpu: int) -> Dict[str, int]:
    """Return torch's figures, or none: under a pluggable allocator they raise or stay at zero."""
    try:
        statistics = torch.cuda.memory_stats(gpu)
    except RuntimeError:
        return {}
    return statistics if statistics.get("reserved_bytes.all.peak") else {}


def _gpu_index(weight: Any) -> int:
    on_gpu = weight is not None and weight.is_cuda
    return int(weight.device.index if on_gpu else torch.cuda.current_device())


def _uuid(properties: Any) -> Optional[str]:
    """Return a GPU's UUID. Before torch 2.5 there is none, and the launcher goes by process ids."""
    uuid = getattr(properties, "uuid", None)
    return None if uuid is None else str(uuid)
