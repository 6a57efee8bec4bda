from whyidle.model.cause import Cause
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

# One forward pass more, where a step is about a forward pass and two for the backward one.
RECOMPUTED_SHARE = 0.25
# Without it a job's peak may be several times as high.
MOST_MEMORY_SHARE = 0.25


def check(context: DeviceContext) -> Claim | None:
    settings, run = context.settings, context.run
    used_bytes, total_bytes = settings.reserved_bytes, settings.memory_bytes
    if run is None or not settings.checkpointing:
        return None
    memory = ""
    if context.account.on_gpu:
        if not (used_bytes and total_bytes) or used_bytes > MOST_MEMORY_SHARE * total_bytes:
            return None
        memory = (
            f", although the job uses {used_bytes / 2**20:,.0f} of {total_bytes / 2**20:,.0f} MiB"
        )
    estimate = RECOMPUTED_SHARE * context.account.share(Cause.COMPUTE, Cause.DISPATCH)
    if not context.loses_real_time(estimate):
        return None
    how = context.phrase("checkpointing=off", "by taking out the call that enables it")
    return Claim(
        f"Gradient checkpointing runs each forward pass twice to save memory{memory}.",
        [f"Switch it off if memory allows: {how}."],
        context.place_of("checkpointing=off")
        or context.where(dict.fromkeys(run.training_stacks[:1], 1)),
        {"reserved_bytes": used_bytes, "memory_bytes": total_bytes},
        estimate=estimate,
        needless_share=RECOMPUTED_SHARE * context.share(Cause.COMPUTE),
        fixes=["checkpointing=off"],
    )


RULE = Rule(
    "recomputation",
    "recomputing activations",
    problem="Gradient checkpointing repeats the forward pass, to save memory that is not short.",
    evidence="A model of transformers, diffusers or timm has it switched on, and the job holds "
    "under a quarter of its GPU's memory or runs on a CPU. The loss is an estimate.",
    remedy="Switch it off.",
    check=check,
)
