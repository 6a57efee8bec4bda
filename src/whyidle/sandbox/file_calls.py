"""Judges the changes to files that neither Landlock nor a read-only mount can refuse.

Landlock lets a file's mode, owner and date be changed. And /dev/shm must take new files from
loader workers, which leaves the user's own files there open.
"""

import errno
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from whyidle.probe.protect.shadow import SHARED_MEMORY
from whyidle.sandbox.confinement import ALWAYS_WRITABLE
from whyidle.sandbox.system_calls import Call, Rule, Verdict

# Of a path: the argument with the open file that it is relative to, and the one with its name.
Place = tuple[int | None, int | None]
Numbers = tuple[int | None, int | None]
_NAME, _SECOND_NAME, _FILE, _AT = (None, 0), (None, 1), (0, None), (0, 1)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OPENAT2 = (437, 437)

_CHANGING_ATTRIBUTES: dict[str, tuple[Numbers, Place]] = {
    "chmod": ((90, None), _NAME),
    "fchmod": ((91, 52), _FILE),
    "fchmodat": ((268, 53), _AT),
    "fchmodat2": ((452, 452), _AT),
    "chown": ((92, None), _NAME),
    "fchown": ((93, 55), _FILE),
    "lchown": ((94, None), _NAME),
    "fchownat": ((260, 54), _AT),
    "utime": ((132, None), _NAME),
    "utimes": ((235, None), _NAME),
    "utimensat": ((280, 88), _AT),
    "truncate": ((76, 45), _NAME),
    "setxattr": ((188, 5), _NAME),
    "lsetxattr": ((189, 6), _NAME),
    "fsetxattr": ((190, 7), _FILE),
    "removexattr": ((197, 14), _NAME),
    "lremovexattr": ((198, 15), _NAME),
    "fremovexattr": ((199, 16), _FILE),
}
_CHANGING_FOLDERS: dict[str, tuple[Numbers, list[Place]]] = {
    "mkdir": ((83, None), [_NAME]),
    "mkdirat": ((258, 34), [_AT]),
    "mknodat": ((259, 33), [_AT]),
    "rmdir": ((84, None), [_NAME]),
    "unlink": ((87, None), [_NAME]),
    "unlinkat": ((263, 35), [_AT]),
    "rename": ((82, None), [_NAME, _SECOND_NAME]),
    "renameat": ((264, 38), [_AT, (2, 3)]),
    "renameat2": ((316, 276), [_AT, (2, 3)]),
    "link": ((86, None), [_NAME, _SECOND_NAME]),
    "linkat": ((265, 37), [_AT, (2, 3)]),
    "symlink": ((88, None), [_SECOND_NAME]),
    "symlinkat": ((266, 36), [(1, 2)]),
}


class FileCalls:
    def __init__(self, writable: Sequence[str], record: Callable[[str], None]) -> None:
        self.made: set[str] = set()  # The trial's own entries at the top of /dev/shm.
        self._writable = tuple(os.path.join(each, "") for each in writable)
        self._record = record

    def rules(self) -> list[Rule]:
        attribute, entries = self._change_attribute, self._change_entries
        return [
            *(Rule(n, functools.partial(attribute, at)) for n, at in _CHANGING_ATTRIBUTES.values()),
            *(Rule(n, functools.partial(entries, at)) for n, at in _CHANGING_FOLDERS.values()),
            Rule((2, None), functools.partial(self._open, _NAME), only_if=(1, _WRITING)),
            Rule((85, None), functools.partial(self._open, _NAME)),
            Rule((257, 56), functools.partial(self._open, _AT), only_if=(2, _WRITING)),
            Rule(_OPENAT2, lambda call: errno.ENOSYS),  # Its callers fall back to openat.
        ]

    def _open(self, place: Place, call: Call) -> Verdict:
        return self._judge_shared(_path(call, place, follow=True))

    def _change_entries(self, places: list[Place], call: Call) -> Verdict:
        verdicts = [self._judge_shared(_path(call, each, follow=False)) for each in places]
        return next(filter(None, verdicts), None)

    def _change_attribute(self, place: Place, call: Call) -> Verdict:
        path = _path(call, place, follow=True)
        is_system = any(map(Path(path).is_relative_to, ALWAYS_WRITABLE))
        if is_system or f"{path}/".startswith(self._writable) or not os.path.exists(path):
            return self._judge_shared(path)
        return self._refuse(path)

    def _judge_shared(self, path: str) -> Verdict:
        if not path.startswith(f"{SHARED_MEMORY}/") or f"{path}/".startswith(self._writable):
            return None
        top = "/".join(path.split("/")[:4])
        if top in self.made or not os.path.lexists(top):
            self.made.add(top)
            return None
        return self._refuse(path)

    def _refuse(self, path: str) -> int:
        self._record(f"refused a change to {path}")
        return errno.EROFS


def _path(call: Call, place: Place, follow: bool) -> str:
    folder, name = place
    text = "" if name is None else call.text(name)
    if folder is None:
        return call.resolve(text, follow=follow)
    return call.resolve(text, call.integer(folder), follow)
