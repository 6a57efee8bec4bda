import msgspec

from whyidle.model.comparison import Result
from whyidle.model.encoding import to_json
from whyidle.reports import GetDetail


def render(report: Result, _get_detail: GetDetail) -> bytes:
    return msgspec.json.format(to_json(report)) + b"\n"
