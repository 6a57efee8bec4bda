"""Doubles a number of workers or a batch size while that pays, and picks the steps to prove."""

import psutil

from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.model.tuning import Unit
from whyidle.tune import curve
from whyidle.tune.evaluation import Entry
from whyidle.tune.measurement import Measurement

DOUBLING_PAYS = 1.12
MOST_DOUBLINGS = 11
MOST_WORKERS = 32
STILL_WAITING_SHARE = 0.1
# One run cannot tell these apart, so the runner-up is proven as well.
CLOSE_BEHIND = 0.88


def doubled(name: str, entries: list[Entry]) -> Setup | None:
    last, ratios = entries[-1], [1, *(each.ratio for each in entries)]
    if last.screening is None or len(entries) >= MOST_DOUBLINGS:
        return None
    value, run = 2 * int(last.change.fixes[name]), last.screening
    if not FIXES[name].resizes_batches:
        pays = ratios[-1] >= DOUBLING_PAYS * ratios[-2]
        waited_s = run.run.steps.input_ns[-int(run.work["steps"]) :].sum() / 1e9
        may_wait = waited_s > STILL_WAITING_SHARE * run.timed_s or run.run.settings.input_in_graph
        fits = value <= MOST_WORKERS and may_wait
    else:
        # One noisy run looks like a plateau, so it takes two to end the curve.
        pays = max(ratios[-2:]) >= DOUBLING_PAYS * max(ratios[:-2], default=0)
        examples = run.loader.examples if run.loader else None
        # A GPU refuses what does not fit. The host would swap, or end some other process.
        has_room = run.on_gpu or 2 * run.facts.peak_bytes < psutil.virtual_memory().available
        fits = has_room and (examples is None or 2 * value <= examples)
    return Setup({name: str(value)}) if pays and fits else None


def with_partner(candidate: Candidate, entries: list[Entry]) -> Setup | None:
    """Proving a gain far below the prediction could take the whole budget."""
    best = max(entries, key=lambda each: each.ratio)
    if candidate.partner and candidate.predicted and 0 < best.ratio < candidate.predicted[0]:
        return best.change.plus(candidate.partner)
    return None


def shortlist(plain: Measurement, hopeful: list[Entry], unit: Unit) -> list[Entry]:
    """The others are restated against the first of these, which is what they lost to."""
    if not hopeful:
        return []
    if not any(FIXES[name].resizes_batches for name in hopeful[0].change.fixes):
        ranked = sorted(hopeful, key=lambda each: -each.ratio)[:2]
        chosen = [each for each in ranked if each.ratio >= CLOSE_BEHIND * ranked[0].ratio]
    else:
        sound = [each for each in hopeful if each.trial.learns_as_well]
        runs = [
            curve.smallest_near_best([plain, *(e.screening for e in some if e.screening)], unit)
            for some in (hopeful, sound)
        ]
        chosen = [each for each in hopeful if any(each.screening is run for run in runs)]
    lead = max(chosen, key=lambda each: each.ratio, default=None)
    for each in hopeful:
        if lead is not None and not any(each is one for one in chosen):
            each.trial.against, each.trial.predicted = lead.trial.fixes, None
            each.trial.speedup = round(each.ratio / lead.ratio, 3)
            each.trial.reason = f"run once, and stated against {' '.join(lead.change.labels)}"
    return chosen
