"""Has the kernel hold chosen system calls of a trial until its supervisor has judged each.

This is seccomp's user notification, which needs Linux 5.5 and no privilege. It guards against a
job's ordinary doings, not against a program that sets out to get round it.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whyidle.sandbox.confinement import call_libc, forbid_new_privileges

MACHINES = ("x86_64", "aarch64")
_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_SECCOMP, _IO_URING_SETUP = (317, 277), 425
_SET_FILTER = 1
# The first keeps older kernels from slowing the job with their defences against Spectre.
_NO_MITIGATIONS, _NEW_LISTENER, _UNINTERRUPTED = 4, 8, 32
_LOAD, _IF_EQUAL, _IF_ANY_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_RECEIVE, _SEND, _ADD_FILE, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = _AT_THIS_NUMBER = _WAKE_ON_SAME_CORE = 1
_HERE = -100  # AT_FDCWD.
PAGE_BYTES = 4096

Instruction = tuple[int, int, int, int]


@dataclass(frozen=True)
class Call:
    """A system call that is waiting for its verdict."""

    listener: int
    id: int
    thread: int
    arguments: tuple[int, ...]

    def integer(self, place: int) -> int:
        return ctypes.c_int(self.arguments[place]).value

    def read(self, address: int, size_bytes: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size_bytes, address)

    def file(self, number: int) -> str:
        """Return a path that leads to what the caller has open under that number."""
        return f"/proc/{self.thread}/{'cwd' if number == _HERE else f'fd/{number}'}"

    def file_flags(self, number: int) -> int:
        with open(f"/proc/{self.thread}/fdinfo/{number}") as facts:
            return next(int(line.split()[1], 8) for line in facts if line.startswith("flags:"))

    def resolve(self, name: str, folder: int = _HERE, follow: bool = True) -> str:
        """Return the real path of a name as the caller means it."""
        for own in ("/proc/self/", "/proc/thread-self/"):
            name = name.replace(own, f"/proc/{self.thread}/", 1) if name.startswith(own) else name
        path = os.path.join(self.file(folder), name) if name else self.file(folder)
        parent, last = os.path.split(path.rstrip("/"))
        if follow or not name:
            return os.path.realpath(path)
        return os.path.normpath(os.path.join(os.path.realpath(parent), last))

    def text(self, place: int) -> str:
        address = self.arguments[place]
        return os.fsdecode(self.read(address, PAGE_BYTES).partition(b"\0")[0]) if address else ""

    def replace_file(self, number: int, own: int) -> None:
        """Put one of this process's open files in place of the caller's. It needs Linux 5.9."""
        on_exec = self.file_flags(number) & os.O_CLOEXEC
        order = struct.pack("QIIII", self.id, _AT_THIS_NUMBER, own, number, on_exec)
        fcntl.ioctl(self.listener, _ADD_FILE, order)


# None lets the call go ahead. Otherwise it returns that error number, or succeeds for zero.
Verdict = int | None


class Rule(NamedTuple):
    numbers: tuple[int | None, int | None]  # On each of the MACHINES.
    judge: Callable[[Call], Verdict]
    # Only where that argument has any of those bits.
    only_if: tuple[int, int] | None = None
    # Not where its last three arguments are all this value.
    unless_marked: int | None = None


def _machine() -> int:
    if os.uname().machine not in MACHINES:
        raise OSError(errno.ENOSYS, "this needs x86-64 or ARM64")
    return MACHINES.index(os.uname().machine)


def _instructions(rule: Rule) -> list[Instruction]:
    def load(place: int, half: int = 0) -> Instruction:
        return _LOAD, 0, 0, 16 + 8 * place + 4 * half

    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)
    if rule.only_if:
        place, bits = rule.only_if
        low, high = bits & 0xFFFFFFFF, bits >> 32
        tests = [load(place), (_IF_ANY_SET, 3, 0, low), load(place, 1), (_IF_ANY_SET, 1, 0, high)]
        return [*tests, allow, ask]
    marked: list[Instruction] = []
    for place in (3, 4, 5) if rule.unless_marked else ():
        marked += [load(place), (_IF_EQUAL, 0, 2 * (5 - place) + 1, rule.unless_marked or 0)]
    return [*marked, *[allow] * bool(marked), ask]


def hold_calls(rules: Sequence[Rule]) -> int:
    """Filter this thread and all that it starts. Return the file on which the calls arrive."""
    machine, missing = _machine(), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), missing]
    # What io_uring does for a program passes no filter. Its users fall back to ordinary calls.
    program += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 1, _IO_URING_SETUP), missing]
    for rule in rules:
        if (number := rule.numbers[machine]) is not None:
            body = _instructions(rule)
            program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    forbid_new_privileges()
    flags = _NO_MITIGATIONS | _NEW_LISTENER
    try:
        listener = call_libc(
            "syscall", _SECCOMP[machine], _SET_FILTER, flags | _UNINTERRUPTED, header
        )
    except OSError:  # Before Linux 5.19.
        listener = call_libc("syscall", _SECCOMP[machine], _SET_FILTER, flags, header)
    with contextlib.suppress(OSError):  # Before Linux 6.6.
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_SAME_CORE)
    return listener


def judge_calls(listener: int, rules: Sequence[Rule]) -> None:
    """Run until the last filtered process has ended."""
    judges = {rule.numbers[_machine()]: rule.judge for rule in rules}
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        with contextlib.suppress(FileNotFoundError):  # The caller has been killed meanwhile.
            notice = fcntl.ioctl(listener, _RECEIVE, bytes(80))
            call_id, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
            try:
                verdict = judges[number](Call(listener, call_id, thread, tuple(arguments)))
            except Exception:  # What cannot be judged is refused.
                verdict = errno.EPERM
            flags = _CONTINUE * (verdict is None)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call_id, 0, -(verdict or 0), flags))
