"""Turns a recording into one account per device: a ledger, and the lines behind each cause."""

from whyidle.account.attached import attached_account
from whyidle.account.live import live_accounts
from whyidle.account.result import Account
from whyidle.account.trace import trace_accounts
from whyidle.model.recording import Recording


def accounts_of(recording: Recording) -> list[Account]:
    accounts = []
    for process in recording.processes:
        if process.run is not None and recording.job is not None:
            launched_ns = recording.job.started_ns
            accounts += live_accounts(process, process.run, recording.stacks, launched_ns)
        elif process.attached is not None:
            accounts.append(attached_account(process, process.attached, recording))
        elif process.timeline is not None:
            accounts += trace_accounts(process, process.timeline, recording.stacks)
    return accounts
