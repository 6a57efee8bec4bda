import msgspec

from whyidle.model.encoding import to_json
from whyidle.model.tuning import Result
from whyidle.reports import GetDetail


def render(report: Result, _get_detail: GetDetail) -> bytes:
    return msgspec.json.format(to_json(report)) + b"\n"
