"""The CPU lines of top and iostat."""

import re

from whyidle.model.sensors import CpuSplit

_PERCENT = r"(\d{1,3}[.,]\d{1,2})"
_TOP = re.compile(
    rf"Cpu(?:\(s\)|\d{{1,4}})[^\n]{{0,80}}?{_PERCENT}\W{{0,3}}id\W{{1,6}}{_PERCENT}\W{{0,3}}wa"
)
_IOSTAT = re.compile(r"%iowait\s{1,9}%steal\s{1,9}%idle" + 6 * rf"[\s>]{{1,40}}{_PERCENT}%?")


def _split(idle: str, io_wait: str) -> CpuSplit:
    return CpuSplit(float(idle.replace(",", ".")), float(io_wait.replace(",", ".")))


def read_top(text: str) -> list[CpuSplit]:
    return [_split(match[1], match[2]) for match in _TOP.finditer(text)]


def read_iostat(text: str) -> list[CpuSplit]:
    return [_split(match[6], match[4]) for match in _IOSTAT.finditer(text)]
