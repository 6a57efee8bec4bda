"""One entry for each fix: its risk, its frameworks, when it applies, its search and its edit."""

import math
from collections.abc import Iterator
from dataclasses import replace

from whyidle.fixes.entry import Candidate, Fix, HandEdit, Job, one_of
from whyidle.model.plan import Setup
from whyidle.model.report import Finding

TRUE = ("true",)
ONE_THREAD = Setup({"threads": "1"})
INPUT_RULES = ("slow-input", "slow-storage", "worker-restart")
MOST_PREFETCH = 8
LEAST_RESTART_SHARE = 0.04
GROUP_SIZES = range(2, 129)
USUAL_GROUP = 32
LONGEST_GROUPED_STEP_S = 0.02


def _loader(
    keyword: str, advice: str | dict[str, str] = "", position: int | None = None
) -> HandEdit:
    return HandEdit(advice, "Loader", keyword, position)


def _torch(advice: str | dict[str, str]) -> dict[str, HandEdit]:
    return {"torch": HandEdit(advice)}


def _before_training(statement: str) -> HandEdit:
    return HandEdit(f"Put {statement} before training.", statement=statement)


def _search_workers(job: Job, value: str, finding: Finding) -> Candidate:
    candidate = one_of("workers", value, doubles=finding.rule == "slow-input")
    needs_cores = candidate.doubles and not job.on_gpu and job.threads > 1
    return replace(candidate, partner=ONE_THREAD if needs_cores else None)


def _other_workers(job: Job, finding: Finding) -> Iterator[Candidate]:
    if job.loader is None or job.loader.identity is None:
        return
    named = [each for each in finding.fixes if each.startswith("workers=")]
    if finding.rule == "slow-storage":  # Reads that wait can overlap, however few the cores.
        yield replace(one_of("workers", max(4, 2 * job.workers), doubles=True), source="finding")
    if finding.rule in INPUT_RULES and job.workers and not named:
        if float(finding.evidence.get("off_cpu_share") or 0) > 0.5:
            yield one_of("workers", 2 * job.workers, doubles=True)
        yield one_of("workers", 0)
    # Workers that lose alone may win if they outlast short epochs, or get cores of their own.
    for label in named if finding.rule == "slow-input" and not job.workers else ():
        lasting = Setup({"workers": label.partition("=")[2], "persistent_workers": "true"})
        if job.threads > 1:
            yield Candidate([lasting.plus(ONE_THREAD)])
        yield Candidate([lasting])


def _more_prefetch(job: Job, finding: Finding) -> Iterator[Candidate]:
    if finding.rule in INPUT_RULES and job.workers and job.loader and job.loader.identity:
        yield one_of("prefetch", MOST_PREFETCH)


def _lasting_workers(job: Job) -> Candidate | None:
    # A diagnosis is too short to meet the end of most epochs, but it has timed their start.
    is_measured = job.restart_share > LEAST_RESTART_SHARE
    candidate = one_of("persistent_workers", "true")
    found = replace(candidate, source="finding", rule="worker-restart", saving=job.restart_share)
    return found if is_measured else None


def _fewer_threads(job: Job) -> Candidate | None:
    spare = max(min(math.floor(job.cores) - job.workers, job.threads // 2), 1)
    may_help = job.threads > 1 and (
        job.on_gpu or job.workers or job.rules or job.threads > job.cores
    )
    return one_of("threads", spare if job.workers else 1) if may_help else None


def _grouping(job: Job) -> Candidate:
    """Keras runs past the end of a fixed epoch that the group does not divide."""
    epoch = (job.loader and job.loader.fixed_epoch_batches) or 0
    sizes = [size for size in GROUP_SIZES if epoch % size == 0] or [USUAL_GROUP]
    return one_of("steps_per_execution", min(sizes, key=lambda size: abs(size - USUAL_GROUP)))


def _larger_batch(job: Job) -> Candidate | None:
    size = job.loader and job.loader.batch_size
    size = size or (job.terms.own_batch_size if job.terms.batch_size else None)
    has_room = job.most_batch_ratio >= 2
    return one_of("batch_size", 2 * size, doubles=True) if size and has_room else None


def _less_accumulation(job: Job) -> Candidate | None:
    terms = job.terms
    if not (terms.accumulation and terms.batch_size):
        return None
    fewer = (each for each in range(1, terms.passes) if terms.passes % each == 0)
    passes = next((each for each in fewer if terms.passes / each <= job.most_batch_ratio), None)
    return replace(one_of("accumulation", passes), source="finding") if passes else None


def _batch_for_launches(job: Job, finding: Finding) -> Iterator[Candidate]:
    if finding.rule == "launch-bound" and (candidate := _larger_batch(job)):
        yield replace(candidate, source="finding")


_NO_WORKERS = "Pass num_workers=0, and no persistent_workers, prefetch_factor or timeout."
_NEED_WORKERS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")
_WORKERS = {
    "torch": replace(
        _loader("num_workers", {"0": _NO_WORKERS}, 5),
        clashes={"0": _NEED_WORKERS},
        caveat="Workers do not see what the loop changes in the dataset during an epoch.",
    ),
    "tf.data": HandEdit(callee="map", keyword="num_parallel_calls"),
    "keras": HandEdit("Give this dataset workers={value}."),
}
_PREFETCH = {
    "torch": _loader("prefetch_factor"),
    "tensorflow": HandEdit("End this dataset with .prefetch({value})."),
}
_CACHE = _before_training("whyidle.feed.cache_decoding()")
_CHECKPOINTING = "Do not enable gradient checkpointing."
_TRIM = "Pad each batch only to its own longest sequence."
_ANOMALY = "Take anomaly detection out, and unset CUDA_LAUNCH_BLOCKING."
_DEBUG = {
    "torch": HandEdit(_ANOMALY, "set_detect_anomaly", "mode", 0, literal="False")
} | dict.fromkeys(("keras", "tensorflow"), HandEdit("Take the forced eager mode out."))
_GC = {
    "rare": "Take this collection out of the loop, or run it every few hundred steps.",
    "freeze": "Call gc.freeze() once the model and the data are loaded.",
}
_EMPTY_CACHE = "Take empty_cache() out of the loop, or run it every few hundred steps."
_THREADS = replace(
    _before_training("torch.set_num_threads({value})"), callee="set_num_threads", position=0
)
_FUSED = (
    "Pass fused=True. Fused SGD is unsafe on a CPU's 16-bit weights, and with momentum beside a "
    "GradScaler or layers that are unfrozen later; and Lightning's mixed precision cannot clip a "
    "fused one."
)
_TF32 = {"torch": _before_training('torch.set_float32_matmul_precision("high")')}
_AUTOCAST = {
    "bf16": "Put this call under torch.autocast(device, torch.bfloat16).",
    "fp16": "Put this call under torch.autocast(device), and use a torch.amp.GradScaler.",
}
_CHANNELS_LAST = (
    "Give the model its pictures as x.to(memory_format=torch.channels_last). If it has a flag for "
    "channels last, use that."
)
_ATTENTION = 'Load the model with attn_implementation="sdpa". It then returns no attention weights.'
_GRAPH = "Wrap the step that calls this model in whyidle.feed.GraphedStep."
_GROUP = "Pass steps_per_execution={value}. Batch callbacks then run less."
_BATCH_SIZE = {
    "torch": _loader("batch_size", position=1),
    "tf.data": HandEdit("Batch this dataset by {value}."),
    "keras": HandEdit("", "fit", "batch_size", 2),
}
_ACCUMULATION = "Accumulate {value} batches in an update, and enlarge them to keep its samples."
_LR_SCALE = HandEdit("Multiply every learning rate by {value}, those of a schedule too.")
_COMPILE = {
    "true": "Wrap the model that is called here in torch.compile(model), unless the job ever "
    "differentiates its gradients.",
    "cuda-graphs": 'Wrap the model called here in torch.compile(mode="reduce-overhead").',
}
_POLICY = (
    'Before building the model, call keras.mixed_precision.set_global_policy("mixed_{value}"), '
    'and give the output layer dtype="float32".'
)
_BUCKET = "Give this loader a batch_sampler that groups examples of like length."
_TOKENS = "Pass batch_sampler=whyidle.feed.TokenBatchSampler(lengths, {value})."

_ENTRIES = [
    Fix("prefetch", "exact", _PREFETCH, for_finding=_more_prefetch),
    Fix(
        "workers",
        "exact",
        _WORKERS,
        least=0,
        online="numerics",
        reaches_evaluation=True,
        search=_search_workers,
        for_finding=_other_workers,
    ),
    Fix(
        "persistent_workers",
        "exact",
        {
            "torch": replace(
                _loader("persistent_workers"),
                caveat="They do not see later changes to the dataset.",
            )
        },
        TRUE,
        online="numerics",
        guess=_lasting_workers,
    ),
    Fix(
        "cache",
        "exact",
        dict.fromkeys(("torch", "tensorflow", "jax"), _CACHE),
        TRUE,
        online="exact",
        reaches_evaluation=True,
        fills_first=True,
    ),
    Fix("pin_memory", "exact", {"torch": _loader("pin_memory")}, TRUE, online="numerics"),
    Fix("checkpointing", "exact", _torch(_CHECKPOINTING), ("off",), needs_memory=True),
    Fix(
        "validate_args",
        "exact",
        {
            "torch": _before_training(
                "torch.distributions.Distribution.set_default_validate_args({value})"
            )
        },
        ("false",),
        online="numerics",  # A job may count on the error that a NaN raises.
        reaches_evaluation=True,
    ),
    Fix("trim_padding", "numerics", _torch(_TRIM), TRUE),
    Fix("debug", "exact", _DEBUG, ("off",)),
    Fix(
        "gc",
        "exact",
        dict.fromkeys(("torch", "tensorflow", "jax"), HandEdit(_GC, "collect", removes_call=True)),
        (*_GC,),
        online="numerics",  # A finalizer may run later.
        offline_values=("freeze",),  # Nothing would collect what was frozen in mid-run.
    ),
    Fix(
        "empty_cache",
        "exact",
        {"torch": HandEdit(_EMPTY_CACHE, "empty_cache", removes_call=True)},
        ("rare",),
        online="exact",
    ),
    Fix(
        "threads",
        "numerics",
        {"torch": _THREADS},
        online="numerics",
        reaches_evaluation=True,
        # Small operators share out badly.
        search=lambda job, value, finding: one_of("threads", *dict.fromkeys((value, "1"))),
        guess=_fewer_threads,
    ),
    Fix(
        "fused_optimizer",
        "numerics",
        {
            "torch": HandEdit(
                _FUSED, "Adam|AdamW|SGD|Adagrad", "fused", None, {"true": ("foreach",)}
            )
        },
        TRUE,
        online="numerics",
        guess=lambda job: not job.settings.inference and one_of("fused_optimizer", "true"),
        saving=lambda job: 0.6 * job.optimizer_share,
    ),
    Fix("tf32", "numerics", _TF32, TRUE, online="numerics", reaches_evaluation=True),
    Fix(
        "cudnn_benchmark",
        "numerics",
        {"torch": _before_training("torch.backends.cudnn.benchmark = {value}")},
        ("true", "false"),
        reaches_evaluation=True,
        guess=lambda job: (
            job.on_gpu
            and "aten::convolution" in job.operators
            and one_of("cudnn_benchmark", "true", "false")
        ),
    ),
    Fix(
        "channels_last",
        "numerics",
        _torch(_CHANNELS_LAST),
        TRUE,
        guess=lambda job: job.may_have_pictures and one_of("channels_last", "true"),
        saving=lambda job: 0.3 * job.convolution_share,
    ),
    Fix("attention", "numerics", _torch(_ATTENTION), ("sdpa",), reaches_evaluation=True),
    Fix("autocast", "numerics", _torch(_AUTOCAST), (*_AUTOCAST,)),
    Fix("cuda_graph", "numerics", _torch(_GRAPH), TRUE),
    Fix(
        "steps_per_execution",
        "numerics",
        {"keras": HandEdit(_GROUP, "compile", "steps_per_execution")},
        search=lambda job, value, finding: _grouping(job),
        guess=lambda job: (
            job.settings.can_group_steps and job.step_s < LONGEST_GROUPED_STEP_S and _grouping(job)
        ),
        saving=lambda job: 0.5,
    ),
    Fix("accumulation", "numerics", _torch(_ACCUMULATION), guess=_less_accumulation),
    Fix("lr_scale", "optimisation", dict.fromkeys(("torch", "keras"), _LR_SCALE), is_factor=True),
    Fix(
        "batch_size",
        "optimisation",
        _BATCH_SIZE,
        resizes_batches=True,
        for_finding=_batch_for_launches,
        guess=lambda job: "per-sample-loop" not in job.rules and _larger_batch(job),
        saving=lambda job: min(job.overhead_share + job.optimizer_share, 0.9),
    ),
    Fix(
        "compile",
        "numerics",
        _torch(_COMPILE),
        (*_COMPILE,),
        start_s=900,
        search=lambda job, value, finding: one_of(
            "compile", *(_COMPILE if job.on_gpu else [value])
        ),
        guess=lambda job: job.on_gpu and one_of("compile", "true"),
        saving=lambda job: 0.1 + 0.5 * job.overhead_share,
    ),
    Fix(
        "jit_compile",
        "numerics",
        {"keras": HandEdit("", "compile", "jit_compile")},
        TRUE,
        start_s=300,
        guess=lambda job: (
            job.settings.can_group_steps
            and not job.settings.jit_compile
            and one_of("jit_compile", "true")
        ),
        saving=lambda job: 0.15,
    ),
    Fix(
        "mixed_precision",
        "numerics",
        {"keras": HandEdit(_POLICY)},
        ("bf16", "fp16"),
        guess=lambda job: job.on_gpu and one_of("mixed_precision", "bf16", "fp16"),
    ),
    Fix("bucket", "optimisation", _torch(_BUCKET), TRUE, start_s=90),
    Fix("max_tokens", "optimisation", _torch(_TOKENS), resizes_batches=True, start_s=90),
]
FIXES = {fix.name: fix for fix in _ENTRIES}
