import re

from whyidle.account.sampled import fairest
from whyidle.account.steps import in_steps
from whyidle.account.track import sum_by
from whyidle.model.cause import WORKING
from whyidle.rules.common.rule import LEAST_SHARE, Claim, DeviceContext, Rule

_CHECKS = re.compile(
    r"/torch/distributions/(distribution\.py:(__init__|_validate_sample)|constraints\.py:)"
)
STATEMENT = "torch.distributions.Distribution.set_default_validate_args(False)"


def check(context: DeviceContext) -> Claim | None:
    run, steady, stacks = context.run, context.account.steady, context.recording.stacks
    if run is None or steady is None:
        return None
    samples = run.samples.take(fairest(run.samples, in_steps(run.steps, steady, run.samples.at_ns)))
    lines = {
        stack: weight
        for stack, weight in sum_by(samples.stack, samples.weight_ns).items()
        if any(_CHECKS.search(f"{each.file}:{each.function}") for each in stacks.walk(stack))
    }
    # A check waits for a GPU that is still at work, and that wait loses nothing.
    idle = 1 - context.account.share(*WORKING) * context.account.on_gpu
    share = idle * sum(lines.values()) / max(int(samples.weight_ns.sum()), 1)
    if share < LEAST_SHARE:
        return None
    return Claim(
        "torch.distributions checks its arguments each time that one is built or given a sample.",
        [f"Put {STATEMENT} before training. A NaN then no longer raises there."],
        context.where(dict(lines)),
        {},
        estimate=share,
        fixes=["validate_args=false"],
    )


RULE = Rule(
    "argument-checks",
    "checking the arguments of distributions",
    problem="Each of torch's distributions checks its arguments, and on a GPU waits to do so.",
    evidence="Stack samples inside those checks, for 5% of the time or more.",
    remedy="Switch the checks off once the job is known to work.",
    check=check,
)
