"""The one thing to do after reading a report."""

from whyidle.account.result import Account
from whyidle.diagnose.examine import Examined
from whyidle.diagnose.findings import Found
from whyidle.model.secrets import command_line

ANY_COMMAND = "python train.py"


def next_step(first: Examined, found: list[Found], judged: list[Account], verdict: str) -> str:
    is_known = first.job is not None and bool(first.job.command)
    command = command_line(first.job.command) if first.job and is_known else ANY_COMMAND
    if verdict == "not-on-gpu" and not found[0].account:
        return "whyidle check"
    if first.is_text:
        return f"whyidle attach PID for a running job, or whyidle run -- {ANY_COMMAND}"
    if verdict == "hang":
        return f"fix that wait, and start again with: whyidle run -- {command}"
    if first.job and not first.accounts:
        return "start the job as usual, and then: whyidle attach PID"
    is_unprofiled = verdict == "unknown" or any(each.is_sampled for each in judged)
    if is_unprofiled:
        return f"whyidle run -- {command}"
    if found and found[0].account and found[0].finding.where and not found[0].finding.fixes:
        return f"make that change, and prove it with: whyidle compare --since HEAD -- {command}"
    if verdict == "healthy" or any(each.finding.fixes for each in found):
        return f"whyidle tune -- {command}"
    return f"make that change, and measure again with: whyidle run -- {command}"
