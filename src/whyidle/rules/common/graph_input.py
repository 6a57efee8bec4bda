"""The lines and the advice of slow-input, for Keras, TensorFlow and JAX."""

from whyidle.account.places import at
from whyidle.account.result import LineWeights
from whyidle.account.sampled import fairest
from whyidle.account.steps import in_steps
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.model.report import Place
from whyidle.rules.common.rule import Claim, DeviceContext

MOST_WORKERS_SUGGESTED = 8
# Python that runs for less of the wait than this is not what the pipeline waits for.
LEAST_HELPER_SHARE = 0.3
# Handing over a batch that is ready takes up to this long.
MOST_HANDLING_MS = 0.8
MESSAGES = {
    "tf.data": "The tf.data pipeline does not keep up.",
    "generator": "The generator does not keep up, and builds one batch at a time.",
    "PyDataset": "The dataset's __getitem__ does not keep up.",
    "queue": "The step waits for its queue: the threads that fill it do not keep up.",
    "arrays": "Keras shuffles the arrays and cuts them into batches, afresh for each epoch.",
}


def advised(context: DeviceContext, claim: Claim) -> Claim | None:
    settings, load = context.settings, context.load
    kind = settings.input_kind
    if _is_only_handling(context):
        # That is a cost per call, like the other calls into the runtime, and has the same cures.
        context.left[Cause.DISPATCH] = context.share(Cause.DISPATCH) + context.left.pop(Cause.INPUT)
        return None
    stage = _slowest_stage(context)
    in_helpers = context.where(_helper_lines(context))
    named = {(place.file, place.line) for place in in_helpers}
    stage = [place for place in stage if (place.file, place.line) not in named]
    for place in stage if not in_helpers else ():
        place.role = "time" if place.role == "setting" else place.role
    claim.where = (in_helpers + stage) or claim.where
    claim.message = MESSAGES.get(kind or "", "Each step waits for its batch.")
    claim.evidence = {"source": kind, "busy_cores": round(load.busy_cores, 2) if load else None}
    workers = int(min(max(load.usable_cores if load else 2, 2), MOST_WORKERS_SUGGESTED))
    if kind == "arrays":
        claim.advice = [
            "If the arrays are on disk, load them. If epochs are short, make them longer."
        ]
    elif load and load.cores_are_used_up:
        claim.would_not_help.append("more input threads (the job's cores are used up)")
    elif kind == "tf.data" and settings.has_serial_map:
        claim.fixes.append(f"workers={workers}")
        claim.advice.insert(0, f"Give map num_parallel_calls={workers}{at(stage)}.")
    elif kind == "PyDataset":
        claim.fixes.append(f"workers={workers}")
        claim.advice.insert(0, f"Try workers={workers}, in processes if the work is pure Python.")
    elif kind == "generator":
        claim.advice.append("Or make it a keras.utils.PyDataset or Sequence, with workers.")
    elif kind == "queue":
        claim.advice.append("Or fill the queue from more threads.")
    elif kind is None and context.run:
        claim.advice.append("Or prepare the next batches in other processes while this one trains.")
    if kind == "tf.data" and settings.prefetches is False:
        claim.fixes.append("prefetch=4")
    return claim


def _is_only_handling(context: DeviceContext) -> bool:
    step_ms = context.account.throughput.step_ms
    return bool(context.run and step_ms and context.share(Cause.INPUT) * step_ms < MOST_HANDLING_MS)


def _slowest_stage(context: DeviceContext) -> list[Place]:
    stages, timeline = context.settings.input_stages_at, context.timeline
    slowest = timeline.slowest_stage if timeline else None
    if slowest is None and len(stages) == 1:
        slowest = 0
    known = (
        slowest is not None and slowest < len(stages) and context.settings.input_kind != "arrays"
    )
    return context.setting(stages[slowest or 0]) if known else []


def _helper_lines(context: DeviceContext) -> LineWeights:
    """Of the Python that other threads run. What the framework calls is likelier to be input."""
    run, steady, stacks = context.run, context.account.steady, context.recording.stacks
    if run is None or steady is None:
        return {}
    samples = run.worker_samples
    samples = samples.take(in_steps(run.steps, steady, samples.at_ns) & (samples.timed == 1))
    samples = samples.take(fairest(samples, samples.stack >= 0))
    lines = dict(sum_by(samples.stack, samples.weight_ns))
    called = {
        stack: float(ns)
        for stack, ns in lines.items()
        if any(frame.origin == "framework" for frame in stacks.walk(stacks.site(stack)))
    }
    waited_ns = int(run.samples.weight_ns[in_steps(run.steps, steady, run.samples.at_ns)].sum())
    least_ns = LEAST_HELPER_SHARE * context.share(Cause.INPUT) * waited_ns
    for chosen in (called, {stack: float(ns) for stack, ns in lines.items()}):
        if chosen and sum(chosen.values()) >= least_ns:
            return chosen
    return {}
