import msgspec

from whyidle.model.tuning import Result
from whyidle.reports import GetDetail


def render(report: Result, _get_detail: GetDetail) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"
