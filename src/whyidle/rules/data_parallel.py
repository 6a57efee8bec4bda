from whyidle.rules.rule import Case, Claim, Rule

REMEDY = "Run one process per GPU, with torchrun and DistributedDataParallel."


def check(case: Case) -> Claim | None:
    gpus = case.settings.data_parallel_gpus
    if case.run is None and case.timeline and "DataParallel.forward" in case.timeline.names:
        gpus = len(set(case.timeline.device.device.tolist()))
    if gpus < 2:
        return None
    return Claim(
        f"nn.DataParallel drives {gpus} GPUs from one process, and copies the model every step.",
        [REMEDY],
        case.setting(case.settings.data_parallel_at),
        {"gpus": gpus},
    )


RULE = Rule(
    "data-parallel",
    "driving several GPUs from one process",
    problem="`nn.DataParallel` copies the model to every GPU on every step, under one GIL.",
    evidence="`nn.DataParallel` over two or more GPUs. With fewer it does nothing.",
    remedy=REMEDY,
    check=check,
    outranks=("launch-bound", "python-overhead", "exposed-communication"),
)
