"""Times several winning fixes against the plain job, since a product of proofs is wide."""

import copy

from whyidle.model.plan import Setup
from whyidle.tune import proof
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Baseline, Entry

WIDEST = 1.32  # The ratio of an interval's ends.
LONGEST_S = 40.0
FEWEST_PAIRS = 8


def is_wanted(winner: Baseline) -> bool:
    timed = winner.setup.fixes.keys() - {"lr_scale"}
    return len(timed) > 1 and winner.gain.high > WIDEST * winner.gain.low


def narrow(winner: Baseline, against_plain: Evaluation) -> None:
    runner, change = against_plain.tally.runner, Setup(winner.setup.fixes)
    plain = against_plain.examined.baseline.setup
    if not (winner.entry and winner.setup.flags == plain.flags and runner.can_switch(change)):
        return
    against_plain.tally.on_run(f"timing {' '.join(change.labels)} against the plain job")
    trial, until_s = winner.entry.trial, runner.elapsed_s + min(LONGEST_S, runner.left_s)
    entry = Entry(change, winner.setup, copy.copy(trial), True, plain, latest=winner.entry.latest)
    gain = winner.gain
    try:
        while gain.high > WIDEST * gain.low and runner.elapsed_s < until_s and not entry.is_out:
            entry.rounds += [pair for _, pair in against_plain.round_of([entry])]
            if len(entry.rounds) >= FEWEST_PAIRS:
                gain = proof.gain_of(against_plain.with_pauses(entry, entry.rounds))
    finally:
        if gain.half_width < winner.gain.half_width and gain.low > 1 and entry.unit == trial.unit:
            winner.gain, winner.against_plain = gain, entry
            against_plain.tally.state_gain(trial, gain)
            against_plain.tally.on_result(trial)
