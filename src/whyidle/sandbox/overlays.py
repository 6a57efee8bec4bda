"""Chooses the folders whose writes the kernel diverts, whichever library or program makes them."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from whyidle.sandbox.confinement import ALWAYS_WRITABLE, mount_points

# No job should write here, unless it is its own folder.
SYSTEM_FOLDERS = ("/bin", "/boot", "/etc", "/lib", "/lib64", "/run", "/sbin", "/sys", "/usr")
MOST_FOLDERS = 64
MOST_ENTRIES_EXAMINED = 5000


def choose(project: Path, command: Sequence[str], privileged: bool) -> list[str]:
    """The widest folders around the project, the home and all that the job is pointed at.

    Without privilege, an overlay cannot copy what has another owner or group.
    """
    points = [Path(each) for each in mount_points()]
    named = [*command, *(each.rpartition("=")[2] for each in command), *os.environ.values()]
    places = [os.path.expanduser("~"), *(text for text in named if text.startswith(("/", "..")))]
    places += [each.path for each in _entries(project) if each.is_symlink()]
    if privileged:
        places += [*map(str, Path("/").iterdir()), *map(str, points)]
    chosen: list[Path] = []
    refused: set[Path] = set()
    # A wide folder is examined only near its top, which may not reach the project's own files.
    if not (privileged or all(map(_is_own, _entries(project)))):
        refused = {project, *project.parents}
    for place in [project, *(Path(os.path.realpath(each)) for each in places)]:
        is_system = _within(place, SYSTEM_FOLDERS) and place != project
        if is_system or _within(place, [*ALWAYS_WRITABLE, *chosen]) or len(chosen) >= MOST_FOLDERS:
            continue
        for folder in [place, *place.parents][::-1]:
            if folder not in refused and _can_overlay(folder, points, privileged):
                chosen.append(folder)
                break
            refused.add(folder)
    return list(map(str, chosen))


def _within(path: Path, folders: Iterable[Path | str]) -> bool:
    return any(map(path.is_relative_to, folders))


def _can_overlay(folder: Path, points: list[Path], privileged: bool) -> bool:
    # An overlay would hide the mounts beneath it.
    if any(point != folder and point.is_relative_to(folder) for point in points):
        return False
    with contextlib.suppress(OSError):
        if folder.is_dir() and os.access(folder, os.W_OK):
            return privileged or (_is_own(folder) and all(map(_is_own, _entries(folder))))
    return False


def _is_own(entry: Path | os.DirEntry[str]) -> bool:
    status = os.lstat(entry)
    return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def _entries(top: Path) -> Iterator[os.DirEntry[str]]:
    """The first few thousand, nearest the top first."""

    def walk() -> Iterator[os.DirEntry[str]]:
        folders = deque([str(top)])
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.popleft()) as listing:
                for entry in listing:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)

    return itertools.islice(walk(), MOST_ENTRIES_EXAMINED)
