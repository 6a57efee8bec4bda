import re

import numpy as np

from whyidle.account.lines import launching_lines
from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

LEAST_COMPUTE = 0.7
_CONVERTS = re.compile("nchwToNhwc|nhwcToNchw")


def check(context: DeviceContext) -> Claim | None:
    work, timeline, computing = context.profile.work, context.timeline, context.share(Cause.COMPUTE)
    if work is None or timeline is None or computing < LEAST_COMPUTE or not context.is_eager:
        return None
    converts = np.array([bool(_CONVERTS.search(each)) for each in timeline.names])
    lengths_ns = work.end_ns - work.start_ns
    share = int(lengths_ns[converts[work.name]].sum()) / max(int(lengths_ns.sum()), 1)
    if not context.loses_real_time(share * computing):
        return None
    return Claim(
        f"{share:.0%} of kernel time converts tensors to the layout of the Tensor Cores, and back.",
        ["Give the model its pictures as x.to(memory_format=torch.channels_last)."],
        context.model_call()
        or context.where(launching_lines(timeline, converts[timeline.device.name])),
        {"conversion_share": round(share, 3)},
        estimate=share * computing,
        needless_share=share * computing,
        fixes=["channels_last=true"],
    )


RULE = Rule(
    "layout-conversion",
    "converting between memory layouts",
    problem="cuDNN converts each convolution's tensors to channels last, and its results back.",
    evidence="The GPU computes for 70% of the step, and 5% of the step is in cuDNN's kernels that "
    "convert between NCHW and NHWC.",
    remedy="Keep the pictures in channels last.",
    check=check,
)
