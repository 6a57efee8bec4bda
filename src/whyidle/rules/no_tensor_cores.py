import re

import numpy as np

from whyidle.account.lines import launching_lines
from whyidle.model.cause import Cause
from whyidle.model.timeline import DeviceKind
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

LEAST_COMPUTE = 0.7
LEAST_FP32_MATRIX_SHARE = 0.25
# Such kernels run two to four times as fast on Tensor Cores. Take the low end.
RECOVERABLE = 0.5

_FP32_MATRIX = re.compile(
    r"sgemm|scudnn|ffma|simt|f32f32_f32f32|(convolve|[wd]grad|winograd|gemm)\w*<float",
    re.IGNORECASE,
)
_TENSOR_CORE = re.compile(r"884|1688|16816|tensorop|tf32|[hw]mma|gmma|f16|half", re.IGNORECASE)
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX ?\d|\bT(400|500|550|600|1000|1200|2000)\b|AMD|Radeon")


def check(context: DeviceContext) -> Claim | None:
    account, timeline = context.account, context.timeline
    if (
        account.profile.work is None
        or timeline is None
        or context.share(Cause.COMPUTE) < LEAST_COMPUTE
    ):
        return None
    gpu = next((gpu for gpu in timeline.gpus if account.device == f"cuda:{gpu.index}"), None)
    if gpu is None or (gpu.capability or (0, 0)) < (7, 0):
        return None
    if _WITHOUT_TENSOR_CORES.search(gpu.name or ""):
        return None
    is_fp32 = [bool(_FP32_MATRIX.search(n) and not _TENSOR_CORE.search(n)) for n in timeline.names]
    kernels = account.profile.work.take(account.profile.work.kind == DeviceKind.KERNEL)
    lengths_ns = kernels.end_ns - kernels.start_ns
    fp32 = int(lengths_ns[np.array(is_fp32)[kernels.name]].sum()) / max(int(lengths_ns.sum()), 1)
    if fp32 < LEAST_FP32_MATRIX_SHARE:
        return None
    has_bf16 = (gpu.capability or (0, 0)) >= (8, 0)
    if context.settings.trainer:
        policy, value = ("mixed_bfloat16", "bf16") if has_bf16 else ("mixed_float16", "fp16")
        advice = f"Try the {policy} policy, with the output layer in float32."
        fixes = [f"mixed_precision={value}"]
    elif not context.is_eager:
        advice, fixes = (
            f"Compute in {'bfloat16' if has_bf16 else 'float16, with loss scaling'}.",
            [],
        )
    elif has_bf16:
        tf32 = context.phrase("tf32=true", 'torch.set_float32_matmul_precision("high") for TF32')
        advice = f"Try {tf32}, or {context.phrase('autocast=bf16', 'autocast to bf16')}."
        fixes = ["tf32=true", "autocast=bf16"]
    else:
        fixes = ["autocast=fp16"]
        advice = f"Try {context.phrase(fixes[0], 'autocast to fp16, with a GradScaler')}."
    lines = launching_lines(timeline, np.array(is_fp32)[timeline.device.name])
    sizes = ", ".join(context.settings.unaligned_sizes)
    aligning = [f"They work at any size, but are fastest at multiples of 8, unlike {sizes}."]
    return Claim(
        f"{fp32:.0%} of kernel time is fp32 matrix work that leaves the Tensor Cores unused.",
        [f"{advice} Rounding changes, so check the loss.", *aligning * bool(sizes)],
        context.setting(context.settings.compiled_at)
        or context.where(lines)
        or context.model_call(),
        {"fp32_matrix_share": round(fp32, 3), "unaligned_sizes": sizes or None},
        estimate=RECOVERABLE * fp32 * context.share(Cause.COMPUTE),
        needless_share=fp32 * context.share(Cause.COMPUTE),
        fixes=fixes,
    )


RULE = Rule(
    "no-tensor-cores",
    "computing in fp32 without Tensor Cores",
    problem="The GPU is busy, but in fp32 matrix kernels that do not use its Tensor Cores.",
    evidence="An NVIDIA GPU that has them computes for 70% of the step, and a quarter of that is "
    "in kernels whose names say fp32. The loss is an estimate.",
    remedy="TF32 or bf16 from Ampere on; before that, fp16 with loss scaling. Tensor Cores work "
    "at any size, and are fastest where layer sizes are multiples of 8.",
    check=check,
)
