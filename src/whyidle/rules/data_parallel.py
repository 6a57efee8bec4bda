from whyidle.rules.common.rule import Claim, DeviceContext, Rule

REMEDY = "Run one process per GPU, with torchrun and DistributedDataParallel."


def check(context: DeviceContext) -> Claim | None:
    gpus = context.settings.data_parallel_gpus
    if (
        context.run is None
        and context.timeline
        and "DataParallel.forward" in context.timeline.names
    ):
        gpus = len(set(context.timeline.device.device.tolist()))
    if gpus < 2:
        return None
    return Claim(
        f"nn.DataParallel drives {gpus} GPUs from one process, and copies the model every step.",
        [f"{REMEDY} Divide the batch size by {gpus}, or learning changes."],
        context.setting(context.settings.data_parallel_at),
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
