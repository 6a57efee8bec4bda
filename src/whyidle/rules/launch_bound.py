from collections import Counter

from whyidle.model.cause import WORKING, Cause
from whyidle.rules.rule import Case, Claim, Rule

# Every job pays some dispatch, and a profiler inflates it.
LEAST_SHARE = 0.30
# Less is enough when the device is idle this much and nothing larger explains it.
LEAST_SHARE_AS_MAIN_CAUSE = 0.20
LEAST_IDLE = 0.35


def check(case: Case) -> Claim | None:
    ledger, share = case.account.ledger, case.share(Cause.DISPATCH)
    assert ledger is not None
    others = [cause for cause in Cause if cause not in (*WORKING, Cause.DISPATCH)]
    is_main_cause = 1 - ledger.share(*WORKING) >= LEAST_IDLE and all(
        ledger.share(cause) < share for cause in others
    )
    # The Python between many small operators is the cost of calling them too.
    with_python = share + case.share(Cause.PYTHON)
    if share < LEAST_SHARE and not (is_main_cause and with_python >= LEAST_SHARE_AS_MAIN_CAUSE):
        return None
    operators, on_gpu = case.account.operators, case.account.on_gpu
    per_step = len(operators.events) // operators.steps if operators and operators.steps else None
    graphs = ', with mode="reduce-overhead" for CUDA graphs' if on_gpu else ""
    claim = Claim(
        "The operators are so small that starting them takes much of the step: the model, at "
        f"this batch size, is too small to fill this {'GPU' if on_gpu else 'CPU'}.",
        [f"Try torch.compile{graphs}, and a fused optimizer."],
        # The backward pass only repeats these operators, so its line would tell nothing.
        case.where(dict(Counter(operators.stacks if operators else ()))),
        {"forward_operators_per_step": per_step},
        {Cause.DISPATCH: share},
        fixes=["compile=true", "fused_optimizer=true"],
    )
    if case.timeline and any(n in ("aten::lstm", "aten::gru") for n in case.timeline.names):
        claim.advice = ["Try a fused optimizer. torch.compile does not capture nn.LSTM or nn.GRU."]
        claim.fixes.remove("compile=true")
    # An earlier rule that took most of the dispatch found a cost per sample.
    if share > ledger.share(Cause.DISPATCH) / 2:
        claim.advice.insert(
            0,
            "Try a larger batch, and compare samples or tokens per second. It changes learning, "
            "so check the loss.",
        )
    if case.run is None:
        case.notes.append("The profiler slows the host, so a trace overstates dispatch.")
    return claim


RULE = Rule(
    "launch-bound",
    "starting many small operators",
    problem="The device finishes each operator before the host can start the next.",
    evidence="Dispatch takes 30% of the step; or, where it is the main reason for idleness, 20% "
    "with the Python between the operators. Short kernels alone prove nothing.",
    remedy="A larger batch, which changes learning; torch.compile; CUDA graphs; a fused optimizer. "
    "A small model may never fill a large GPU: watch samples per second, not utilisation.",
    check=check,
)
