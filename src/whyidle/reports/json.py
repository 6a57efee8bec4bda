import msgspec

from whyidle.model.tuning import Result


def render(report: Result) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"
