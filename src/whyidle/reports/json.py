import msgspec

from whyidle.model.report import Report


def render(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"
