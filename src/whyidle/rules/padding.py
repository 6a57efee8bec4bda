from whyidle.model.cause import Cause
from whyidle.model.report import Place
from whyidle.rules.common.input_work import building_lines, slowest_loader
from whyidle.rules.common.rule import CHANGES_LEARNING, Claim, DeviceContext, Rule

# Batches of like lengths have up to a fifth.
LEAST_PADDING = 0.33
# Shorter batches use the device less well: one real job gained 1.23× where 1.65× was implied.
RECOVERABLE = 0.6
SAMPLER = "batch_sampler=whyidle.feed.TokenBatchSampler(lengths, max_tokens)"
_SKIPS_PADDING = ("aten::_pack_padded_sequence", "aten::_nested_tensor_from_mask")


def check(context: DeviceContext) -> Claim | None:
    run, steady = context.run, context.account.steady
    if run is None or steady is None:
        return None
    steps = run.steps.take(steady & (run.steps.counted == 1) & (run.steps.positions > 0))
    if not len(steps) or (context.timeline and set(_SKIPS_PADDING) & set(context.timeline.names)):
        return None
    padding = 1 - int(steps.tokens.sum()) / int(steps.positions.sum())
    working = context.share(Cause.COMPUTE if context.account.profiled else Cause.UNEXPLAINED)
    if not context.account.profiled and context.settings.input_in_graph:
        return None  # The step may only be waiting.
    if not context.account.profiled and context.account.on_gpu:
        working = min(working, context.utilization or 0)  # Only the driver saw the GPU.
    estimate = RECOVERABLE * padding * working
    if padding < LEAST_PADDING or not context.loses_real_time(estimate):
        return None
    loader = slowest_loader(context)
    where = _padding_lines(context)
    if loader is not None:
        where += context.setting(loader.built_at)
    where = where or context.model_call()
    widths = steps.positions / steps.samples.clip(1)
    advice = [
        f"Batch sequences of like length together, with {context.phrase('bucket=true', SAMPLER)}."
        + ("" if context.settings.inference else f" {CHANGES_LEARNING}")
    ]
    fixes = ["bucket=true", f"max_tokens={int(steps.positions.mean())}"] * context.is_eager
    if widths.max() < 1.02 * widths.min():
        control = context.control("trim_padding")
        how = f", with {control.phrase('false')}. {control.caveat}".rstrip() if control else "."
        advice.insert(0, f"Pad each batch only to its own longest sequence{how}")
        where = context.place_of("trim_padding") + where
        if context.settings.heeds_masks:  # Grouping by length gains nothing at a fixed width.
            fixes = ["trim_padding=true"]
    return Claim(
        f"{padding:.0%} of the positions in a batch are padding. Utilisation counts them as work.",
        advice,
        where,
        {"padding_share": round(padding, 3), "positions_per_step": int(steps.positions.mean())},
        estimate=estimate,
        needless_share=padding * working,
        fixes=fixes,
    )


def _padding_lines(context: DeviceContext) -> list[Place]:
    """Where the job was seen to pad, if it does so batch by batch."""
    stacks = context.recording.stacks
    padding = {
        stack: weight
        for stack, weight in building_lines(context).items()
        if (site := stacks.site(stack)) >= 0 and "pad" in (stacks.leaf(site).code or "").lower()
    }
    return context.where(padding)[:1]


RULE = Rule(
    "padding",
    "computing on padding",
    problem="Many positions in a batch are padding, so the device is busy with nothing.",
    evidence="Over a third is padding, read from a mask, from lengths or from the pad id of "
    "batches on the CPU, in a model that does not pack its sequences. The loss is an estimate.",
    remedy="Pad per batch, bucket by length, or fill batches to a budget of tokens.",
    check=check,
)
