"""Whether a job that trains nothing still gives the same outputs for the same inputs."""

import numpy as np

from whyidle.model.columns import Floats
from whyidle.tune.measurement import Measurement

FEWEST_ROWS = 3
# bf16 keeps about three digits, and loses some in each layer.
MOST_ERROR = 0.05
# Texts that begin alike are taken for the same input, so a few rows may differ by right.
ROWS_WITHIN = 0.8


def are_comparable(plain: Measurement, trial: Measurement) -> bool:
    return len(_errors(plain, trial)) >= FEWEST_ROWS


def are_identical(plain: Measurement, trial: Measurement) -> bool:
    return not _errors(plain, trial).any()


def difference(plain: Measurement, twin: Measurement, trial: Measurement) -> str | None:
    if not are_comparable(plain, trial):
        return "its outputs could not be compared: too few of its inputs are the plain job's"
    luck = np.quantile(_errors(plain, twin), ROWS_WITHIN) if are_comparable(plain, twin) else 0
    error = float(np.quantile(_errors(plain, trial), ROWS_WITHIN, method="higher"))
    if error <= MOST_ERROR + 2 * luck:
        return None
    return f"its outputs differ from the plain job's, by {min(error, 1):.0%} or more"


def _errors(plain: Measurement, trial: Measurement) -> Floats:
    """For each input that both had, against the size of a usual output."""
    before, after = (dict(each.facts.outputs[::-1]) for each in (plain, trial))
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
