"""Reads the settings that rules ask about, live, since any library may change them."""

import os
from typing import Any, Dict, Optional

import torch

from ..clock import now_ns
from ..hooks import Args, Hooks
from ..stacks import NO_STACK
from ..watch import Watch

FIRST_INTERVAL_NS = 50000000
LONGEST_INTERVAL_NS = 10000000000


class Settings:
    def __init__(self, watch: Watch, hooks: Hooks) -> None:
        self._watch = watch
        self._hooks = hooks
        self.given: Dict[str, Any] = {}  # By a library on top, such as Keras.
        self.reset()

    def reset(self) -> None:
        self.next_reading_ns = 0
        self._interval_ns = FIRST_INTERVAL_NS
        self._written: Dict[str, Any] = {}
        self._anomaly_detection = False
        self.set_at: Dict[str, int] = {}
        self._replicas = 0

    def install(self) -> None:
        modes = torch.autograd.anomaly_mode
        patch = self._hooks.patch
        patch("settings", torch, "set_num_threads", self._before_threads)
        patch("settings", modes.detect_anomaly, "__enter__", self._before_detection)
        patch("settings", modes.set_detect_anomaly, "__init__", self._before_detection)
        patch("settings", torch.nn.DataParallel, "__init__", self._before_replicas, self._count)

    def _before_threads(self, _args: Args, _kwargs: Dict[str, Any]) -> None:
        self.set_at["threads"] = self._watch.here()

    def _before_detection(self, args: Args, kwargs: Dict[str, Any]) -> None:
        if kwargs.get("mode", args[1] if len(args) > 1 else True):
            self.set_at["anomaly_detection"] = self._watch.here()

    def _before_replicas(self, args: Args, _kwargs: Dict[str, Any]) -> Any:
        self.set_at["data_parallel"] = self._watch.here()
        return args[0]

    def _count(self, module: Any, _result: Any) -> None:
        self._replicas = len(getattr(module, "device_ids", ()))

    def check_backward(self) -> None:
        # As a context manager, anomaly detection is off again by the end of the step.
        detecting = torch.is_anomaly_enabled()
        if detecting != self._anomaly_detection:
            self._anomaly_detection = detecting
            self.next_reading_ns = 0

    def uses_gpu(self) -> bool:
        return "device_name" in self._written

    def gpu(self) -> Optional[int]:
        """The one that the job trains on, which need not be the current device."""
        return int(self._written["device"][len("cuda:") :]) if self.uses_gpu() else None

    def read(self, weight: Any) -> None:
        self.next_reading_ns = now_ns() + self._interval_ns
        self._interval_ns = min(2 * self._interval_ns, LONGEST_INTERVAL_NS)
        facts: Dict[str, Any] = {
            "framework": "torch " + str(torch.__version__),
            "gpu_build": bool(torch.version.cuda or getattr(torch.version, "hip", None)),
            "cuda_build": torch.version.cuda,
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "threads": torch.get_num_threads(),
            "threads_at": self.set_at.get("threads", NO_STACK),
            "anomaly_detection": self._anomaly_detection,
            "anomaly_detection_at": self.set_at.get("anomaly_detection", NO_STACK),
            "data_parallel_gpus": self._replicas,
            "data_parallel_at": self.set_at.get("data_parallel", NO_STACK),
            "device": "cpu" if weight is None else str(weight.device),
            **self.given,
        }
        # Any other question would start CUDA in a job that does not use it.
        started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if started and torch.cuda.memory_reserved(_gpu_index(weight)):
            facts.update(self._read_gpu(_gpu_index(weight)))
        if facts != self._written:
            self._written = facts
            self._watch.journal.write("settings", now_ns(), facts)

    def _read_gpu(self, index: int) -> Dict[str, Any]:
        properties = torch.cuda.get_device_properties(index)
        return {
            "device": "cuda:%d" % index,
            "device_name": properties.name,
            "device_uuid": _uuid(properties),
            "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            "allocator_retries": torch.cuda.memory_stats(index).get("num_alloc_retries"),
            "reserved_bytes": torch.cuda.max_memory_reserved(index),
            "memory_bytes": properties.total_memory,
        }


def _gpu_index(weight: Any) -> int:
    on_gpu = weight is not None and weight.is_cuda
    return int(weight.device.index if on_gpu else torch.cuda.current_device())


def _uuid(properties: Any) -> Optional[str]:
    """Before torch 2.5 there is none, and the launcher goes by process ids."""
    uuid = getattr(properties, "uuid", None)
    return None if uuid is None else str(uuid)
