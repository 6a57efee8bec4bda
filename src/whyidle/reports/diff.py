"""A tuning's edits as a patch."""

from whyidle.model.comparison import Result
from whyidle.model.tuning import Tuning
from whyidle.reports import GetDetail


def why_no_patch(tuning: Tuning) -> str:
    if tuning.best is None:
        return "no fix was proven faster"
    advice = " ".join(" ".join(each.advice for each in tuning.edits).split())
    return f"none of the changes is a certain edit of a file in this folder. By hand: {advice}"


def render(result: Result, _get_detail: GetDetail) -> bytes:
    if not isinstance(result, Tuning):
        return b"# There is no patch: only tune and run --auto prove a change.\n"
    text = result.patch or f"# There is no patch: {why_no_patch(result)}\n"
    return text.encode(errors="replace")
