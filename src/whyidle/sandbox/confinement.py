"""The kernel's ways of making everything but the scratch folder read-only for this process."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from whyidle.probe.protect.shadow import SHARED_MEMORY

ALWAYS_WRITABLE = ("/dev", "/proc")
EMPTY_FOLDER = "empty"  # In the scratch folder.

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# statvfs and mount number these alike. A namespace may not drop those that it inherited.
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITING = 0x1FF2  # Writing a file, and making or removing an entry of any kind.
_MOVING, _TRUNCATING = 0x2000, 0x4000  # From Landlock's second and third versions.
_NO_NEW_PRIVILEGES, _CHILD_SUBREAPER = 38, 36
_ADMINISTRATION = 21  # CAP_SYS_ADMIN.

_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function: str, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result = int(getattr(_libc, function)(*widened))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    call_libc("prctl", _CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    call_libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def landlock(scratch: str) -> None:
    version = call_libc("syscall", _CREATE_RULESET, None, 0, 1)
    rights = _WRITING | _MOVING * (version >= 2) | _TRUNCATING * (version >= 3)
    rules = call_libc("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in (scratch, *ALWAYS_WRITABLE):
        beneath = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        call_libc("syscall", _ADD_RULE, rules, 1, beneath, 0)
    forbid_new_privileges()
    call_libc("syscall", _RESTRICT_SELF, rules, 0)


def read_only_mounts(scratch: str, overlays: dict[str, str]) -> list[str]:
    """`overlays` gives folders that stay writable, each with a name in the scratch folder for its
    changes. Returns those that the kernel would overlay.
    """
    _enter_namespace()
    points = mount_points()
    # Opened first, since an overlay hides what is under it.
    originals = {folder: _reference(folder) for folder in (scratch, *overlays)}
    sockets = {path: _reference(path) for path in _sockets_in(overlays)}
    os.chdir(scratch)  # Its name may hold the commas and colons that separate options.
    overlaid: list[str] = []
    for folder, name in sorted(overlays.items()):
        if folder == SHARED_MEMORY:
            name = _in_memory(name)
        if _overlay(
            originals[folder], folder, name, any(map(Path(folder).is_relative_to, overlaid))
        ):
            overlaid.append(folder)
    for path, original in {**sockets, scratch: originals[scratch]}.items():
        with contextlib.suppress(FileNotFoundError):
            _mount(original, path, _BIND)
    for point in points:
        if point in overlaid or any(Path(point).is_relative_to(w) for w in ALWAYS_WRITABLE):
            continue
        try:
            kept = os.statvfs(point).f_flag & _KEPT_FLAGS
            _mount("none", point, _REMOUNT | _BIND | _READ_ONLY | kept)
        except OSError as error:
            # What cannot be reached, or is hidden under another mount, cannot be written either.
            if error.errno not in (errno.EACCES, errno.ENOENT, errno.EINVAL, errno.ESTALE):
                raise
    return overlaid


def _in_memory(name: str) -> str:
    """Return a name in a new tmpfs with the room that /dev/shm has, since loaders run out of it."""
    os.mkdir(name)
    size_bytes = max(shutil.disk_usage(SHARED_MEMORY).free, 1)
    _mount("tmpfs", name, 0, "tmpfs", f"size={size_bytes}")
    return f"{name}/changes"


def _reference(path: str) -> str:
    """A name that goes on leading to what is there now; if nothing is, to an empty folder."""
    try:
        return f"/proc/self/fd/{os.open(path, os.O_PATH)}"
    except OSError:
        return EMPTY_FOLDER


def _sockets_in(folders: Iterable[str]) -> set[str]:
    """No connection can be made through an overlay, as to a database or to CUDA's MPS."""
    lines = map(os.fsdecode, Path("/proc/net/unix").read_bytes().splitlines())
    bound = {line.split(maxsplit=7)[-1] for line in lines}
    inside = tuple(os.path.join(folder, "") for folder in folders)
    return {path for path in bound if path.startswith(inside) and os.path.exists(path)}


def _overlay(original: str, folder: str, name: str, is_nested: bool) -> bool:
    upper, work = f"{name}.upper", f"{name}.work"
    with contextlib.suppress(OSError):
        # A folder that is not there yet is a cache, inside another overlay.
        for each in (upper, work, EMPTY_FOLDER, *([folder] if is_nested else [])):
            os.makedirs(each, exist_ok=True)
        os.chmod(upper, stat.S_IMODE(os.stat(original).st_mode))
    options = f"lowerdir={original},upperdir={upper},workdir={work}"
    for extra in (",userxattr", ""):
        with contextlib.suppress(OSError):
            _mount("overlay", folder, 0, "overlay", options + extra)
            return True
    return False


def is_privileged() -> bool:
    """Whether mounts can be made without a user namespace, which knows one owner and group."""
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(capabilities and int(capabilities[1], 16) >> _ADMINISTRATION & 1)


def mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4]))
        for line in lines
    ]


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call_libc("unshare", _NEW_MOUNTS)
    except PermissionError:
        call_libc("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # First of all, or the mounts that follow would spread to the rest of the machine.
    _mount("none", "/", _RECURSIVE | _PRIVATE)


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = (os.fsencode(source), os.fsencode(target), kind.encode() or None)
    call_libc("mount", *names, flags, os.fsencode(options) or None)
