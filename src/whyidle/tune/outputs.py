"""Whether a job that trains nothing still gives the same outputs for the same inputs."""

import numpy as np

from whyidle.model.columns import Floats
from whyidle.tune.measurement import Measurement

FEWEST_ROWS = 3
# bf16 keeps about three digits, and loses some in each layer.
MOST_ERROR = 0.05


def are_comparable(plain: Measurement, trial: Measurement) -> bool:
    return len(_errors(plain, trial)) >= FEWEST_ROWS


def are_identical(plain: Measurement, trial: Measurement) -> bool:
    return not _errors(plain, trial).any()


def difference(plain: Measurement, twin: Measurement, trial: Measurement) -> str | None:
    if not are_comparable(plain, trial):
        return "its outputs could not be compared: too few of its inputs are the plain job's"
    luck = _errors(plain, twin).max() if are_comparable(plain, twin) else 0
    error = float(_errors(plain, trial).max())
    if error <= MOST_ERROR + 2 * luck:
        return None
    return f"its outputs differ from the plain job's, by {min(error, 1):.0%} or more"


def _outputs_by_input(run: Measurement) -> dict[int, list[str]]:
    """Return each input's output, leaving out any input that recurs with another one."""
    first = dict(run.facts.outputs[::-1])
    ambiguous = {key for key, row in run.facts.outputs if row != first[key]}
    return {key: row for key, row in first.items() if key not in ambiguous}


def _errors(plain: Measurement, trial: Measurement) -> Floats:
    """Return the error for each input that both runs had, as a share of a usual output."""
    before, after = _outputs_by_input(plain), _outputs_by_input(trial)
    keys = [key for key in before if len(before[key]) == len(after.get(key, ()))]
    keys = [key for key in keys if len(before[key]) == len(before[keys[0]])]
    if not keys:
        return np.zeros(0)
    first, second = (np.array([rows[key] for key in keys], float) for rows in (before, after))
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(
            np.where(is_same, 0, first - second), nan=1e30, posinf=1e30, neginf=1e30
        )
    size = np.sqrt(np.square(first[np.isfinite(first)]).sum() / first.size) or 1
    return np.asarray(np.sqrt(np.square(gaps).mean(axis=1)) / size)
