"""A private view of the file system, made of links to the real one and copied out on write.

`root` mirrors `/`. A link there whose target lies outside the private zones stands in for that
target. Before a write, each stand-in on the way becomes a real folder of stand-ins, or a copy.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import stat

# By name, so that these stay the real ones once `os` has been diverted.
from os import close, getcwd, listdir, mkdir, readlink, rename, sendfile, symlink, unlink, utime
from os import open as open_descriptor
from os import stat as status_of
from typing import List, Optional, Sequence

MOST_LINKS = 40
_HERE, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.
SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
SHARED_MEMORY = "/dev/shm"


class Shadow:
    def __init__(
        self, scratch: str, overlaid: Sequence[str] = (), shared_entries: Sequence[str] = ()
    ) -> None:
        """Writes under `overlaid` are diverted by the kernel already.

        In /dev/shm, only the user's entries are diverted: compiled code must find the trial's own.
        """
        self._shared_entries = set(shared_entries)
        self.scratch = scratch
        self.root = os.path.join(scratch, "root")
        self._zones = tuple(os.path.join(zone, "") for zone in (scratch, *overlaid))
        # Folders that may be passed through and not listed, as /home is on many clusters.
        self._unlisted: List[str] = []
        self._unlisted_notes = self.root + ".unlisted"
        with contextlib.suppress(FileNotFoundError):
            notes = (os.path.join(self._unlisted_notes, n) for n in listdir(self._unlisted_notes))
            self._unlisted = [readlink(note) for note in notes]

    def is_private(self, path: str) -> bool:
        if path.startswith(SHARED_MEMORY + "/") and path.split("/")[3] in self._shared_entries:
            return (path + "/").startswith(self._zones)
        return (path + "/").startswith(self._zones + SYSTEM_FOLDERS)

    def create(self) -> None:
        self.mirror("/", self.root)
        for folder in ("/dev", SHARED_MEMORY) if self._shared_entries else ():
            unlink(self.root + folder)
            self.mirror(folder, self.root + folder)

    def for_reading(self, path: str) -> str:
        full = os.path.normpath(path if path.startswith("/") else os.path.join(getcwd(), path))
        if not path or self.is_private(full):
            return path
        if "/../" in path:
            with contextlib.suppress(OSError):
                full = physical(path)  # After a link, `..` does not undo the last name.
        self._reveal(self.root + full)
        return self.root + full

    def _reveal(self, path: str) -> None:
        """Make the stand-in for a name that is asked for in a folder that could not be listed."""
        for folder in self._unlisted:
            start = self.root + folder + "/"
            if path.startswith(start):
                name = path[len(start) :].partition("/")[0]
                with contextlib.suppress(OSError):
                    status_of(os.path.join(folder, name))
                    symlink(os.path.join(folder, name), start + name)

    def stands_in_for(self, path: str) -> Optional[str]:
        target = _link_target(path)
        if target is None or not target.startswith("/") or self.is_private(target):
            return None
        return target

    def for_writing(self, path: str, follow: bool = True, keep: bool = True) -> str:
        """`follow` makes the entry itself private, not just its folder; `keep` copies its bytes."""
        if not path:
            return path
        start = os.path.join(getcwd(), self.for_reading(path))
        here, links = "/", 0
        names = start.rstrip("/").split("/")[::-1]
        while names:
            step = os.path.normpath(os.path.join(here, names.pop()))
            self._reveal(step)
            if step.startswith(self._zones) and (names or follow):
                target = _link_target(step)
                if target is not None:
                    links += 1
                    if links > MOST_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                    target = os.path.normpath(os.path.join(here, target))
                    if not (self.is_private(target) or step.startswith(self.scratch)):
                        # One of the user's own links, in an overlay. Both ways must meet.
                        target = self.for_reading(target)
                        _relink(step, target)
                    if self.is_private(target):
                        here, names = "/", names + target.split("/")[::-1]
                        continue
                    self._copy_out(step, target, keep or bool(names))
            here = step
        return here

    def mirror(self, source: str, folder: str) -> None:
        """Make a folder of stand-ins. The user's own links are carried over, into this view."""
        try:
            names = listdir(source)
        except PermissionError:
            names = []
            self._unlisted.append(source)
            with contextlib.suppress(FileExistsError):
                mkdir(self._unlisted_notes)
            symlink(source, os.path.join(self._unlisted_notes, os.urandom(8).hex()))
        mkdir(folder)
        for name in names:
            real = os.path.join(source, name)
            target = _link_target(real)
            if target is not None and target.startswith("/"):
                target = self.for_reading(target)
            symlink(target or real, os.path.join(folder, name))

    def _copy_out(self, link: str, source: str, keep: bool) -> None:
        lock = open_descriptor(self.scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks start together, and write the same paths.
            if _link_target(link) is not None:
                self._replace(link, source, keep)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            close(lock)

    def _replace(self, link: str, source: str, keep: bool) -> None:
        try:
            status = status_of(source)
        except FileNotFoundError:
            return unlink(link)
        draft = os.path.join(os.path.dirname(link), ".draft-" + os.urandom(8).hex())
        if stat.S_ISDIR(status.st_mode):
            self.mirror(source, draft)
        else:
            copy = open_descriptor(draft, os.O_WRONLY | os.O_CREAT, status.st_mode | 0o600)
            try:
                if keep and stat.S_ISREG(status.st_mode):
                    _copy_bytes(source, copy)
            finally:
                close(copy)
        utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        return _swap_in(draft, link)


def _relink(link: str, target: str) -> None:
    draft = os.path.join(os.path.dirname(link), ".draft-" + os.urandom(8).hex())
    symlink(target, draft)
    rename(draft, link)


def _swap_in(draft: str, link: str) -> None:
    """Swap the names in one step if possible, so that no other rank finds one missing."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and not exchange(_HERE, os.fsencode(draft), _HERE, os.fsencode(link), _EXCHANGE):
        unlink(draft)
    else:
        unlink(link)
        rename(draft, link)


def physical(path: str) -> str:
    """Return a path with every link resolved, but for its last name."""
    folder, name = os.path.split(path)
    opened = open_descriptor(folder or ".", os.O_PATH)
    try:
        return os.path.normpath(os.path.join(readlink("/proc/self/fd/%d" % opened), name))
    finally:
        close(opened)


def _link_target(path: str) -> Optional[str]:
    try:
        return readlink(path)
    except OSError:
        return None


def _copy_bytes(source: str, copy: int) -> None:
    original = open_descriptor(source, os.O_RDONLY)
    try:
        while sendfile(copy, original, None, 2**30):
            pass
    finally:
        close(original)
