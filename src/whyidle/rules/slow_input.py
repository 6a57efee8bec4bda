import math
from collections import Counter

from whyidle.account.places import at
from whyidle.model.cause import Cause
from whyidle.model.control import FORK_ADVICE
from whyidle.model.recording import Attached, Loader
from whyidle.model.timeline import HostKind
from whyidle.rules.common import graph_input, input_stages
from whyidle.rules.common.input_work import (
    MOST_WORKERS_SUGGESTED,
    building_lines,
    building_samples,
    slowest_loader,
    waiting_share,
)
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

MOST_QUEUEING = 0.25  # Of a worker's time.
# Every DataLoader pays for handling, which beside a small model on a CPU is seldom worth a change.
LEAST_CPU_HANDLING_SHARE = 0.3
# Indexing and stacking alone cost up to this much a sample, whatever a few stack samples suggest.
MOST_HANDLING_S = 20e-6
LEAST_BULKY_BYTES, PASSING_BYTES_PER_S = 2**23, 1e9
MAIN_GUARD = "From Python 3.14, the script then needs a __main__ guard."
CHEAPER = "Make the work cheaper, or do it once before training and cache the result."


def check(context: DeviceContext) -> Claim | None:
    share = context.share(Cause.INPUT)
    if not context.loses_real_time(share):
        return None
    if not context.is_eager:
        claim = Claim(
            "", [CHEAPER], context.where(context.lines(Cause.INPUT)), {}, {Cause.INPUT: share}
        )
        return graph_input.advised(context, claim)
    loader = slowest_loader(context)
    if loader and (pinned := _of_pinned_workers(context, loader, share)):
        return pinned
    if loader and (starved := _of_idle_workers(context, loader, share)):
        return starved
    if loader and _is_only_handling(context, loader):
        return _handling_claim(context, loader, share)
    where = context.where(building_lines(context)) or context.where(context.lines(Cause.INPUT))
    claim = Claim("Each step waits for its batch.", [CHEAPER], where, {}, {Cause.INPUT: share})
    if attached := context.account.process.attached:
        _advise_from_stacks(context, claim, attached)
    elif context.run is None:
        _advise_from_trace(context, claim)
    elif loader:
        _advise_on_loader(context, claim, loader)
    else:
        claim.message = "The training loop builds or awaits each batch itself, with no DataLoader."
        claim.advice.append("Or prepare the next batches in other processes while this one trains.")
    if loader and _is_bulky(context, loader):
        _advise_on_size(claim, loader)
    if context.run:
        _advise_on_stages(context, claim)
    return claim


def _advise_on_stages(context: DeviceContext, claim: Claim) -> None:
    stages, loader, cached = input_stages.stages_of(context), slowest_loader(context), CHEAPER
    if stages.is_worth_caching:
        claim.fixes.append("cache=true")
        how = context.phrase("cache=true", "whyidle.feed.cache_decoding(), or whyidle run --auto")
        cached = f"Decode each file only once, with {how}. That gains from the second epoch."
    elif stages.only_converts and loader and loader.batch_size and not loader.streams:
        sample_kb = (loader.batch_bytes or 0) / loader.batch_size / 1e3
        cached = (
            "If each sample is the same in every epoch, and they fit in memory"
            + f" at {sample_kb:,.0f} kB each" * (sample_kb >= 1)
            + ", build them once: pass [dataset[i] for i in range(len(dataset))]"
            + f"{at(context.setting(loader.built_at)[:1])}."
        )
    claim.advice = [cached if each == CHEAPER else each for each in claim.advice]
    input_stages.describe(stages, claim)


def _of_pinned_workers(context: DeviceContext, loader: Loader, share: float) -> Claim | None:
    run, job = context.run, context.recording.job
    assert run is not None and job is not None
    cores = len({core for each in run.worker_cores for core in each})
    usable = job.usable_cores
    if not 0 < cores < min(loader.workers, math.floor(usable / len(context.recording.processes))):
        return None
    return Claim(
        f"The loader's {loader.workers} workers may run on only {cores} of the job's {usable:g} "
        "cores: something has narrowed their CPU affinity.",
        [
            "Widen it again with a worker_init_fn that calls os.sched_setaffinity(0, cores)"
            f"{at(context.setting(loader.built_at))}. KMP_AFFINITY and OMP_PROC_BIND can cause "
            "this."
        ],
        context.where(building_lines(context))[:1] + context.setting(loader.built_at)[:1],
        {"workers": loader.workers, "worker_cores": cores, "usable_cores": usable},
        {Cause.INPUT: share},
        would_not_help=["more loader workers (they would share those cores)"],
    )


def _of_idle_workers(context: DeviceContext, loader: Loader, share: float) -> Claim | None:
    assert context.run is not None
    idle = round(context.run.idle_workers * loader.workers)
    if not (loader.streams and 0 < idle < loader.workers):
        return None
    # Sharding shares out the same work, so it can gain no more than this.
    saved = min(share, idle / loader.workers)
    return Claim(
        f"{idle} of the loader's {loader.workers} workers get{'s' * (idle == 1)} no data: the "
        "stream has fewer shards than there are workers.",
        [f"Split the stream into {loader.workers} shards or more, by its files or num_shards."],
        context.place_of("shards") + context.setting(loader.built_at)[:1],
        {"workers": loader.workers, "idle_workers": idle},
        {Cause.INPUT: saved},
        would_not_help=["more loader workers (they would get no data either)"],
    )


def _is_bulky(context: DeviceContext, loader: Loader) -> bool:
    """Whether merely writing and passing on so many bytes takes much of the wait."""
    waited_s = context.share(Cause.INPUT) * (context.account.throughput.step_ms or 0) / 1e3
    size = loader.batch_bytes or 0
    return size >= LEAST_BULKY_BYTES and size / PASSING_BYTES_PER_S > waited_s / 3


def _advise_on_size(claim: Claim, loader: Loader) -> None:
    passing = " and to pass from a worker" if loader.workers else ""
    claim.message += (
        f" A batch is {(loader.batch_bytes or 0) / 1e6:,.0f} MB, which is slow to write{passing}."
    )
    claim.evidence["batch_bytes"] = loader.batch_bytes
    claim.advice.insert(
        0, "Load it in a smaller form, such as uint8 or sparse, and expand it on the device."
    )


def _is_only_handling(context: DeviceContext, loader: Loader) -> bool:
    """Whether the time goes on torch's own indexing, stacking and passing between processes."""
    if not (loader.workers or loader.stacks_samples):
        return False
    samples_per_s = context.account.throughput.samples_per_s
    share = context.share(Cause.INPUT)
    is_minor = not context.account.on_gpu and share < LEAST_CPU_HANDLING_SHARE
    if is_minor and samples_per_s and share / samples_per_s < MOST_HANDLING_S:
        return True
    stacks, lines = context.recording.stacks, context.lines(Cause.INPUT)
    handling_ns = sum(
        ns
        for stack, ns in lines.items()
        if stack >= 0
        and stacks.site(stack) == stacks.site(loader.used_at)
        and stacks.leaf(stack).function not in ("select", "wait")
    )
    return handling_ns > 0.7 * sum(lines.values())


def _handling_claim(context: DeviceContext, loader: Loader, share: float) -> Claim | None:
    if not context.account.on_gpu and share < LEAST_CPU_HANDLING_SHARE:
        return None
    message, advice = (
        (
            "The workers keep up, but taking each batch over from them is slow.",
            "Return fewer, larger tensors, or use no workers if the data is in memory.",
        )
        if loader.workers
        else (
            "The DataLoader picks the samples one by one and stacks them, in the training process.",
            "If the data is in tensors, index a whole batch at once.",
        )
    )
    where = context.where(context.lines(Cause.INPUT))[:1]
    named = {each.line for each in where}
    where += [each for each in context.setting(loader.built_at)[:1] if each.line not in named]
    claim = Claim(message, [advice], where, {"workers": loader.workers}, {Cause.INPUT: share})
    if (loader.batch_bytes or 0) >= LEAST_BULKY_BYTES:
        claim.advice.clear()
        _advise_on_size(claim, loader)
    return claim


def _advise_from_stacks(context: DeviceContext, claim: Claim, attached: Attached) -> None:
    stacks, load = context.recording.stacks, context.load
    in_workers = context.where(dict(Counter(attached.worker_samples.tolist())))
    claim.where = in_workers or claim.where
    claim.evidence = {
        "workers": attached.workers,
        "busy_cores": round(load.busy_cores, 2) if load else None,
    }
    files = {frame.file for stack in context.lines(Cause.INPUT) for frame in stacks.walk(stack)}
    if not any(file.endswith("dataloader.py") for file in files):
        return
    claim.message = (
        "The loader's workers do not keep up."
        if attached.workers
        else "Batches are built in the training process."
    )
    if load and load.cores_are_used_up:
        claim.would_not_help.append("more loader workers (the job's cores are used up)")
    else:
        text = "Give the DataLoader more workers, if the job lets you set them."
        claim.advice.insert(0, text if attached.workers else f"{text} {MAIN_GUARD}")


def _advise_from_trace(context: DeviceContext, claim: Claim) -> None:
    assert context.timeline is not None
    fetches = context.timeline.host.take(context.timeline.host.kind == HostKind.INPUT)
    if not len(fetches):
        return
    lengths_ns = fetches.end_ns - fetches.start_ns
    claim.evidence = {"fetches": len(fetches), "longest_fetch_ms": int(lengths_ns.max()) / 1e6}
    if "SingleProcess" in context.timeline.names[fetches.name[lengths_ns.argmax()]]:
        claim.message = "Batches are built in the training process."
        claim.advice.insert(
            0, f"Give the DataLoader num_workers, up to the cores that are free. {MAIN_GUARD}"
        )
    else:
        claim.message = "The loader's workers do not keep up."
        claim.advice.append("Raise num_workers only if cores are free, which a trace cannot show.")


def _advise_on_loader(context: DeviceContext, claim: Claim, loader: Loader) -> None:
    assert context.recording.job is not None
    built = context.setting(loader.built_at)
    named = {(place.file, place.line) for place in claim.where}
    leading = context.setting(loader.used_at) if loader.workers else []
    for place in leading:
        place.role = "caller"
    for place in leading[-1:] + (built[:1] if loader.workers_settable else []):
        if (place.file, place.line) not in named:
            claim.where.append(place)
            named.add((place.file, place.line))

    load, waiting = context.load, waiting_share(building_samples(context))
    cores = context.recording.job.usable_cores / len(context.recording.processes)
    claim.evidence = {
        "workers": loader.workers,
        "usable_cores": context.recording.job.usable_cores,
        "busy_cores": round(load.busy_cores, 2) if load else None,
        "off_cpu_share": waiting and round(waiting, 2),
    }
    claim.message = (
        f"The loader's {loader.workers} workers do not keep up."
        if loader.workers > 1
        else "The loader's one worker does not keep up."
        if loader.workers
        else "Batches are built in the training process."
    )
    # A worker that queues for a core is off the CPU too, and more of them would only queue.
    queueing = load is not None and load.waiting_threads > MOST_QUEUEING * max(loader.workers, 1)
    mostly_waits = (waiting or 0) > 0.5 and not (loader.workers and queueing)
    most = min(max(math.floor(cores) * (2 if mostly_waits else 1), 2), MOST_WORKERS_SUGGESTED)
    no_room = not mostly_waits and max(loader.workers, 1) >= cores
    no_room |= bool(loader.workers and load is not None and load.cores_are_used_up)
    if not loader.workers_settable:
        claim.would_not_help.append("asking for more loader workers (the library fixes the number)")
    elif no_room:
        is_full = load is None or load.cores_are_used_up
        why = "the job's cores are used up" if is_full else "the job has no core for another"
        claim.would_not_help.append(f"more loader workers ({why})")
    elif loader.workers >= most and loader.workers >= cores:
        claim.advice.insert(0, "The workers mostly wait, and already outnumber the cores.")
    else:
        # Only a job with cores to spare goes past the usual number.
        workers = most if most > loader.workers else min(2 * loader.workers, math.ceil(cores))
        claim.fixes = [f"workers={workers}"]
        # A library that builds the loader has its own name for them.
        unnamed = f"num_workers={workers}" if len(built) < 2 else f"{workers} loader workers, set"
        setting = context.phrase(claim.fixes[0], unnamed + at(built[:1]))
        caveat = control.caveat if (control := context.control("workers")) else ""
        text = f"On a GPU, try {setting}. {caveat}" if caveat else f"Try {setting}."
        text += f" {FORK_ADVICE}" * loader.needs_fork
        if loader.streams and not loader.workers:
            text += " An IterableDataset must then split its data by worker, or each repeats it."
        claim.advice.insert(1 if caveat else 0, text)


RULE = Rule(
    "slow-input",
    "waiting for data",
    problem="The device is idle while the next batch is fetched or built.",
    evidence="Time in a DataLoader, in tf.data or a queue, or on the lines whose results are "
    "passed to the model. It is a mean over all steps, since the waits often come in bursts.",
    remedy="Loader workers or parallel maps, up to the cores that the job may use; caching; or a "
    "faster version of "
    "the line. Workers are not advised when the cores are used up or a library fixes the number.",
    check=check,
)
