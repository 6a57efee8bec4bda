"""Says what the user gets from a tuning, or what the faster settings would cost."""

import math

from whyidle.model.terms import RunLength
from whyidle.model.tuning import Trial
from whyidle.tune.recipe_checks import FIXED_COUNT, UNTOLD

MOST_OF_A_RUN = 0.75
SHORT_RUN = "The rest of the run was not seen, so check the validation loss of your first full one."
BY_TIME = "The run has no set length, so it gets further in the same time instead of ending sooner."


def summary_of(trials: list[Trial], best: Trial | None, is_exhausted: bool) -> str:
    if best and best.interval and best.speedup:
        (low, high), fixes = best.interval, " ".join(best.fixes)
        if best.loss is not None:
            gain = best.run_speedup or best.speedup
            once = f", after {best.one_off_s:.0f} s once" if best.one_off_s else ""
            pace = f" Its steps are {best.speedup:.1f}× as fast{once}."
            pace *= f"{gain:.1f}" != f"{best.speedup:.1f}"
            return f"About {gain:.1f}× sooner, with the same loss {_when(best)}: {fixes}.{pace}"
        whole = best.run_speedup if (best.run_speedup or 0) < 0.99 * best.speedup else None
        return (
            f"Proven: {best.speedup:.2f}× as many {best.unit} a second ({low:.2f} to {high:.2f}) "
            f"with {fixes}" + (f"; {whole:.2f}× over your whole run." if whole else ".")
        )
    if withheld := [
        each for each in trials if each.outcome == "faster" and each.learns_as_well is not False
    ]:
        trial = max(withheld, key=lambda each: each.speedup or 0)
        return f"No fix is recommended. {' '.join(trial.fixes)} is faster, but {trial.reason}."
    if costly := _nearest(trials):
        return f"No fix is recommended. {_cost(costly)}"
    if any(trial.learns_as_well is False for trial in trials):
        return "No fix is recommended: what ran faster was not shown to learn as well."
    if trials:
        return f"No fix was proven faster, of {len(trials)} tried."
    if is_exhausted:
        return "The job was diagnosed, and there was no fix to try."
    return "The job was diagnosed, but no trial of a fix was completed."


def recipe_notes(trials: list[Trial], best: Trial | None, length: RunLength) -> list[str]:
    notes = []
    if best and best.loss is not None:
        notes += [SHORT_RUN] * ((best.run_share or 0) < MOST_OF_A_RUN)
        notes += [BY_TIME] * (length.counted_in == "time")
    for trial in (each for each in trials if each.reason in (UNTOLD, FIXED_COUNT)):
        if trial.speedup and trial.update_ratio:
            by_epochs = "If it is counted in epochs, or" if trial.reason == UNTOLD else "If"
            notes.append(
                f"{' '.join(trial.fixes)} keeps the loss. {by_epochs} you divide its updates, "
                f"warm-up and schedule by {trial.update_ratio:.3g}, it ends {trial.speedup:.1f}× "
                f"sooner. With as many updates as now, it takes "
                f"{trial.update_ratio / trial.speedup:.1f}× as long."
            )
    return notes


def _nearest(trials: list[Trial]) -> Trial | None:
    """Return the trial that came nearest to the plain job's loss, of those that learnt less."""
    worse = [
        n
        for n in trials
        if n.learns_as_well is False and n.speedup and (n.loss or 0) > (n.plain_loss or math.inf)
    ]
    return min(worse, key=lambda each: each.loss or 0, default=None)


def _cost(trial: Trial) -> str:
    return (
        f"{' '.join(trial.fixes)} is about {trial.speedup:.1f}× as fast, but its loss is "
        f"{trial.loss:.4g} against {trial.plain_loss:.4g} {_when(trial)}."
    )


def _when(trial: Trial) -> str:
    if trial.run_share is None:
        return "after the same samples"
    percent = f"{100 * trial.run_share:.{2 if trial.run_share >= 0.1 else 1}g}"
    return f"after the first {percent}% of your run"
