"""Reads the GPUs through the driver. Any field may be unsupported, and any GPU may vanish."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

from whyidle.model.columns import ABSENT
from whyidle.model.sensors import GpuSamples, GpuSensors, Machine

MIB = 2**20
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):
        return function(*arguments)
    return None


class Device:
    def __init__(self, index: int, handle: Any) -> None:
        self.was_lost = False
        self._handle = handle
        self._activity_since = 0
        memory = self._memory()
        limit_mw = self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit) or self._ask(
            pynvml.nvmlDeviceGetPowerManagementLimit
        )
        self.sensors = GpuSensors(
            index,
            GpuSamples.from_rows([]),
            name=self._ask(pynvml.nvmlDeviceGetName),
            uuid=self._ask(pynvml.nvmlDeviceGetUUID),
            capability=self._ask(pynvml.nvmlDeviceGetCudaComputeCapability),
            memory_total_mib=memory and memory.total // MIB,
            power_limit_w=limit_mw and limit_mw // 1000,
            max_clock_mhz=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            mig=bool((self._ask(pynvml.nvmlDeviceGetMigMode) or [0])[0]),
        )
        support = self._ask(pynvml.nvmlGpmQueryDeviceSupport)
        offered = support is not None and support.isSupportedDevice
        self._counters = [_ask(pynvml.nvmlGpmSampleAlloc) for _ in range(2)] if offered else []
        self._counted_once = False

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(self._handle, *arguments)
        except pynvml.NVMLError as error:
            self.was_lost |= error.value in _LOST
        except UnicodeDecodeError:
            pass  # Some drivers for WSL garble the name.
        return None

    def _memory(self) -> Any:
        """The first version counts what the driver reserves as used, unlike nvidia-smi."""
        read = pynvml.nvmlDeviceGetMemoryInfo
        return self._ask(read, pynvml.nvmlMemory_v2) or self._ask(read)

    def read(self, at_ns: int) -> list[int]:
        """One row of GpuSamples."""
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._memory()
        power_mw = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        events = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if events is None:  # Older drivers know the call by this name.
            events = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        values = (
            at_ns,
            rates.gpu if rates and rates.gpu <= 100 else None,
            memory and memory.used // MIB,
            power_mw and round(power_mw / 1000),
            self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            events and events & 0xFFFF,
            *self._activity(),
        )
        return [ABSENT if value is None else value for value in values]

    def _activity(self) -> list[int | None]:
        """The shares of SMs and of Tensor Cores that were busy since the last reading."""
        if not self._counters or not all(self._counters):
            return [None, None]
        self._counters.reverse()
        had_one = self._counted_once
        self._counted_once = self._ask(pynvml.nvmlGpmSampleGet, self._counters[1]) is not None
        request = pynvml.c_nvmlGpmMetricsGet_t(
            pynvml.NVML_GPM_METRICS_GET_VERSION, 2, *self._counters
        )
        request.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        request.metrics[1].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        if not (had_one and self._counted_once and _ask(pynvml.nvmlGpmMetricsGet, request)):
            return [None, None]
        return [
            round(each.value) if not each.nvmlReturn and 0 <= each.value <= 100 else None
            for each in request.metrics[:2]
        ]

    def processes(self) -> dict[int, int | None] | None:
        """Those that compute, with their memory in MiB."""
        listed = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        if listed is None:
            return None
        return {each.pid: each.usedGpuMemory and each.usedGpuMemory // MIB for each in listed}

    def active_pids(self) -> set[int]:
        samples = self._ask(pynvml.nvmlDeviceGetProcessUtilization, self._activity_since) or []
        self._activity_since = max(
            (each.timeStamp for each in samples), default=self._activity_since
        )
        return {each.pid for each in samples if each.smUtil}


def open_driver() -> tuple[Machine, list[Device]]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Machine([], driver_error=_describe(error.value)), []
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    devices = [Device(index, handle) for index, handle in enumerate(handles) if handle is not None]
    cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion_v2) or _ask(
        pynvml.nvmlSystemGetCudaDriverVersion
    )
    machine = Machine(
        [each.sensors for each in devices],
        driver_version=_ask(pynvml.nvmlSystemGetDriverVersion),
        cuda_version=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
        driver_error=f"{count - len(devices)} of its GPUs do not answer"
        if len(devices) < count
        else None,
    )
    return machine, devices


def _describe(code: int) -> str:
    return {
        pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "it is not installed",
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "it is not loaded",
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "its library and its kernel module differ",
        pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open it",
    }.get(code, f"it answers with error {code}")
