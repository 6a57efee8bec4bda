from whyidle.account.places import at
from whyidle.account.steps import in_steps
from whyidle.account.track import Track, sum_by
from whyidle.model.cause import Cause
from whyidle.model.control import FORK_ADVICE
from whyidle.rules.common.input_work import MOST_WORKERS_SUGGESTED
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import occurrences, stall

REMEDY = "Evaluate less often, on fewer samples, or from checkpoints in another process."
LEAST_LOADING = 0.5
EACH_STEP = "predict() builds a data pipeline on every call. For one batch, use predict_on_batch()."


def check(context: DeviceContext) -> Claim | None:
    claim = stall(context, Cause.EVALUATION, "evaluations", REMEDY)
    if (
        claim
        and context.settings.trainer
        and claim.where
        and ".predict(" in (claim.where[0].code or "")
    ):
        steps = context.account.throughput.steady_steps or 0
        if (occurrences(context, Cause.EVALUATION) or 0) >= steps / 2:
            claim.message, claim.advice = "Each step waits for a prediction.", [EACH_STEP]
    return claim and _blame_loader(context, claim)


def _blame_loader(context: DeviceContext, claim: Claim) -> Claim:
    run, steady = context.run, context.account.steady
    if (
        run is None
        or steady is None
        or not (run.evaluation_input and (loader := run.validation_loader))
    ):
        return claim
    spans = run.spans.take(
        (run.spans.cause == Cause.EVALUATION) & in_steps(run.steps, steady, run.spans.end_ns)
    )
    fetches = run.evaluation_input.take(in_steps(run.steps, steady, run.evaluation_input.end_ns))
    loading = min(int(fetches.own_ns.sum()) / max(int(spans.own_ns.sum()), 1), 1)
    if loading < LEAST_LOADING:
        return claim
    samples = run.worker_samples if loader.workers else run.samples
    inside = Track.covering(spans.start_ns, spans.end_ns).at(samples.at_ns) == 1
    samples, built = samples.take(inside & (samples.timed == 1)), context.setting(loader.built_at)
    claim.where = (
        context.where(dict(sum_by(samples.stack, samples.weight_ns))) or claim.where
    ) + built[:1]
    claim.message += (
        f" {loading:.0%} of that is waiting for the validation loader, not for the model."
    )
    claim.evidence |= {"loader_share": round(loading, 2), "workers": loader.workers}
    claim.advice = ["Make its work cheaper, or build the validation batches once and keep them."]
    if loader.workers_settable and not loader.workers:
        assert context.recording.job and context.run
        workers = min(max(int(context.recording.job.usable_cores), 2), MOST_WORKERS_SUGGESTED)
        # One option may set both loaders.
        workers = max([workers, *(each.workers for each in context.run.loaders)])
        how = context.phrase(f"evaluation_workers={workers}", f"num_workers={workers}{at(built)}")
        claim.advice.insert(
            0, f"Give the validation loader workers: {how}." + f" {FORK_ADVICE}" * loader.needs_fork
        )
    elif loader.workers and not loader.persistent:
        claim.advice.insert(
            0, f"Give the validation loader persistent_workers=True{at(built)}, or more workers."
        )
    return claim


RULE = Rule(
    "evaluation-stall",
    "evaluating",
    problem="Training waits while the model is evaluated.",
    evidence="Time between steps in which the model runs without gradients or in eval mode, with "
    "its loader. A teacher or frozen part that does so on every step does not count.",
    remedy=f"{REMEDY} Where most of the time is in the validation loader, speed that up instead.",
    check=check,
)
