"""Where trials run: a scratch folder, a fresh shadow of the user's files, and a kernel guard."""

import contextlib
import copy
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from whyidle.model.errors import InputError
from whyidle.model.plan import Protection
from whyidle.probe.adapters import COMPILE_CACHE_VARIABLES, DOWNLOAD_CACHE_VARIABLES
from whyidle.probe.protect import incidents, trackers
from whyidle.probe.protect.hosts import Endpoint
from whyidle.probe.protect.shadow import SHARED_MEMORY, SYSTEM_FOLDERS, Shadow
from whyidle.sandbox import overlays
from whyidle.sandbox.confinement import is_privileged
from whyidle.sandbox.removal import remove
from whyidle.sandbox.revision import Revision, put_in_place
from whyidle.sandbox.supervisor import CONFINED, NOT_CONFINED, NOT_SUPERVISED, last_word

METHODS = ("overlay", "landlock", "mounts")
SANDBOXED = "Trials were sandboxed ({}), and changed none of your files{}."
UNPROTECTED = "Trials were not sandboxed: they wrote to your files as the job does."
ALLOWED_HOSTS = " They could change the services that --allow-host named."
OPEN_CONNECTIONS = " Of their connections, only Python's HTTP uploads were refused."

# Programs other than Python cannot be diverted, so the small files are copied beforehand.
MOST_ENTRIES_COPIED = 3000
MOST_ENTRIES_IN_FOLDER = 200
LARGEST_FILE_COPIED_BYTES = 4 * 2**20
MOST_BYTES_COPIED = 64 * 2**20

CACHE_FOLDERS = ("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE", "HF_HUB_CACHE")
COMPILE_CACHES = ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", *COMPILE_CACHE_VARIABLES)


class Workspace:
    def __init__(self, base: Path, temporary: Path, allowed_hosts: Sequence[Endpoint]) -> None:
        self.method = "none"
        self.revision: Revision | None = None  # That the next trial sees, for today's files.
        self._project = self._repository = os.getcwd()
        self._allowed_hosts = allowed_hosts
        self._is_supervised = False
        self._shared_entries: list[str] = []
        self._overlays: dict[str, str] = {}
        self._canary = base / "canary"
        self._canary.touch()
        self._numbers = itertools.count(1)
        self._make_scratch(base / "s", temporary)

    def _make_scratch(self, scratch: Path, temporary: Path) -> None:
        self.scratch, self._temporary = scratch, temporary
        self.journals, self.log = scratch / "root.journals", scratch / "root.log"
        temporary.symlink_to(scratch / "root.tmp")
        scratch.mkdir()

    def another(self) -> "Workspace":
        """Return one with the same protection, for a job that runs beside this one's."""
        other, number = copy.copy(self), next(self._numbers)
        other._make_scratch(
            self.scratch.with_name(f"s{number}"), self._temporary.with_name(f"t{number}")
        )
        return other

    @property
    def description(self) -> str:
        others = ALLOWED_HOSTS * bool(self._allowed_hosts)
        others += OPEN_CONNECTIONS * (not self._is_supervised)
        files = SANDBOXED.format(self.method, "" if others else " or services")
        return (files if self.method in METHODS else UNPROTECTED) + others

    @property
    def protection(self) -> Protection:
        return Protection(
            str(self.scratch),
            list(self._overlays),
            self.method != "none",
            self._allowed_hosts,
            self._is_supervised,
            self._shared_entries,
            self.revision.folder if self.revision and self.method != "overlay" else None,
        )

    def incidents(self) -> list[str]:
        """Of the last trial. Each completes "whyidle's protection ..."."""
        with contextlib.suppress(FileNotFoundError):
            text = self.without_shadow((self.scratch / incidents.FILE_NAME).read_bytes())
            return list(dict.fromkeys(text.decode(errors="replace").splitlines()))
        return []

    def without_shadow(self, text: bytes) -> bytes:
        """Paths as the user knows them."""
        return text.replace(os.fsencode(self.scratch / "root") + b"/", b"/")

    def protect_services_only(self) -> None:
        """As far as this kernel can."""
        _load_gpu_driver()
        self._is_supervised = True
        self.clear()
        answer = last_word(self._supervise([], "/", {}).communicate()[0])
        self._is_supervised = answer.startswith(CONFINED)

    def choose_method(self, command: Sequence[str], repository: str | None = None) -> None:
        """Find the best way to protect files. A `repository` may get an old revision."""
        self._is_supervised, self._repository = True, repository or self._project
        command = [*command, self._repository]
        _load_gpu_driver()
        refusals = []
        for self.method in METHODS:
            self._overlays = self._wanted_overlays(command) if self.method == "overlay" else {}
            if (refusal := self._try_method()) is None:
                return
            refusals.append(f"{self.method}: {refusal}")
        raise InputError(
            f"Trials cannot be kept from changing your files here ({'; '.join(refusals)}). Work in "
            "a copy whose outputs you can lose, and pass --unprotected."
        )

    def _wanted_overlays(self, command: Sequence[str]) -> dict[str, str]:
        folders = overlays.choose(Path(self._project), command, is_privileged())
        wanted = {folder: f"root.{number}" for number, folder in enumerate(folders)}
        # These keep their changes, so that a download happens once and not in every trial.
        caches = {os.path.realpath(path) for path in _caches().values()}
        for number, cache in enumerate(caches):
            if _is_within(cache, folders) and not _is_within(self._project, [cache]):
                wanted[cache] = f"cache.{number}"
        return wanted | {SHARED_MEMORY: "root.shm"}

    def _try_method(self) -> str | None:
        """Gives what keeps it from working here."""
        if f"{self._project}/".startswith(SYSTEM_FOLDERS):
            return "this folder is among the devices, which stay writable"
        self.clear()
        answer = last_word(self._supervise([], "/", {}).communicate()[0])
        if answer.startswith(NOT_SUPERVISED):
            raise InputError(
                "Trials cannot be kept from your databases and services here: this kernel cannot "
                f"pass their connections to whyidle ({answer.removeprefix(NOT_SUPERVISED)}). "
                "Work in a copy that uses no service of value, and pass --unprotected."
            )
        if not answer.startswith(CONFINED):
            return answer.removeprefix(NOT_CONFINED)
        overlaid = json.loads(answer.removeprefix(CONFINED))
        self._overlays = {folder: self._overlays[folder] for folder in overlaid}
        if self.method == "overlay" and not _is_within(self._repository, overlaid):
            return "this folder holds a mount, or files of another owner or group"
        return None

    def clear(self) -> None:
        """No trial may resume from another's checkpoint. Only the caches are kept."""
        for each in self.scratch.glob("root*"):
            remove(each)
        self.journals.mkdir()
        self.log.touch()
        is_direct = SHARED_MEMORY not in self._overlays and os.path.isdir(SHARED_MEMORY)
        self._shared_entries = os.listdir(SHARED_MEMORY) if is_direct else []

    def start(self, command: Sequence[str], variables: dict[str, str]) -> "subprocess.Popen[bytes]":
        variables = variables | trackers.variables(str(self.scratch))
        for name in trackers.DROPPED_VARIABLES:
            variables.pop(name, None)
        variables.setdefault("PYTHONHASHSEED", "0")
        if self.method == "none":
            assert self.revision is None
            (self.scratch / "root").mkdir()
            return self._supervise(command, self._project, variables)
        shadow = Shadow(str(self.scratch), (), self._shared_entries)
        shadow.create()
        folder, replaced = self._project, self.revision.files if self.revision else {}
        if self.method != "overlay":
            folder = shadow.for_writing(self._project)
            _copy_small_files(shadow, self._project)
            put_in_place(replaced, functools.partial(self._private_entry, shadow))
            copied = shadow.for_writing(self._repository)
            command, replaced = [self._into(copied, argument) for argument in command], {}
        variables |= self._private_folders(shadow) | {"PWD": folder}
        return self._supervise(command, folder, variables, replaced)

    def _private_entry(self, shadow: Shadow, path: str) -> str:
        """No kernel guard stands behind whyidle's own writes, so their place is checked."""
        entry = shadow.for_writing(path, follow=False)
        if not _is_within(os.path.realpath(os.path.dirname(entry)), [str(self.scratch)]):
            raise InputError(f"{path} cannot be given its old version without changing your own.")
        return entry

    def _into(self, folder: str, argument: str) -> str:
        flag, equals, path = argument.rpartition("=")
        if f"{path}/".startswith(f"{self._repository}/"):
            return flag + equals + folder + path.removeprefix(self._repository)
        return argument

    def _private_folders(self, shadow: Shadow) -> dict[str, str]:
        """Compiled code writes in these too, so their very names must lead into the scratch."""
        (self.scratch / "root.tmp").mkdir()
        variables = {name: str(self.scratch / name.lower()) for name in COMPILE_CACHES}
        if not self._is_overlaid(tempfile.gettempdir()):
            variables["TMPDIR"] = str(self._temporary)
        caches = {name: path for name, path in _caches().items() if not self._is_overlaid(path)}
        home, usual_cache = os.path.expanduser("~"), caches.pop("~", None)
        if usual_cache and os.access(home, os.X_OK) and not self._is_overlaid(home):
            variables["HOME"] = shadow.for_writing(home)
            link = Path(shadow.for_writing(usual_cache, follow=False))
            remove(link)
            link.symlink_to(self._lasting_mirror(shadow, "cache", usual_cache))
        return variables | {n: self._lasting_mirror(shadow, n, path) for n, path in caches.items()}

    def _is_overlaid(self, path: str) -> bool:
        return _is_within(os.path.realpath(path), self._overlays)

    def _lasting_mirror(self, shadow: Shadow, name: str, source: str) -> str:
        """So that a download or a preprocessing pass happens once, and not in every trial."""
        mirror = self.scratch / name
        if not mirror.exists():
            if os.path.isdir(source):
                shadow.mirror(os.path.realpath(source), str(mirror))
            else:
                mirror.mkdir()
        return str(mirror)

    def _supervise(
        self,
        command: Sequence[str],
        folder: str,
        variables: dict[str, str],
        replaced: dict[str, str | None] | None = None,
    ) -> "subprocess.Popen[bytes]":
        orders = {
            "method": self.method,
            "scratch": str(self.scratch),
            "overlays": self._overlays,
            "replaced": replaced or {},
            "canary": str(self._canary),
            "log": str(self.log),
            "command": list(command),
            "folder": folder,
            "environment": variables,
            "allowed_hosts": self._allowed_hosts,
            "is_supervised": self._is_supervised,
        }
        package_home = str(Path(__file__).parents[2])
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "whyidle.sandbox.supervisor"],
            cwd=self.scratch,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path[1:], package_home])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must not run the job's save-on-interrupt code.
        )
        assert supervisor.stdin is not None
        supervisor.stdin.write(json.dumps(orders).encode() + b"\n")
        supervisor.stdin.flush()
        return supervisor


@contextlib.contextmanager
def open_workspace(allowed_hosts: Sequence[Endpoint] = ()) -> Iterator[Workspace]:
    """It protects nothing until its method is chosen."""
    with contextlib.ExitStack() as cleanup:
        base = short = Path(tempfile.mkdtemp(prefix="whyidle-")).resolve()
        cleanup.callback(remove, base)
        # Loader workers and Ray put sockets under TMPDIR, whose whole path must fit in 107 bytes.
        if base.parent != Path("/tmp"):
            with contextlib.suppress(OSError):
                short = Path(tempfile.mkdtemp(prefix="whyidle-", dir="/tmp"))
                cleanup.callback(remove, short)
        yield Workspace(base, short / "t", allowed_hosts)


def _caches() -> dict[str, str]:
    names = (*CACHE_FOLDERS, *DOWNLOAD_CACHE_VARIABLES)
    named = {name: os.environ[name] for name in names if os.environ.get(name)}
    return named | {"~": os.path.expanduser("~/.cache")}


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def _load_gpu_driver() -> None:
    """CUDA runs this setuid helper on first use after a boot, which a confined job cannot."""
    if os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=30)


def _copy_small_files(shadow: Shadow, project: str) -> None:
    folders, entries_left, bytes_left = deque([project]), MOST_ENTRIES_COPIED, MOST_BYTES_COPIED
    while folders and entries_left > 0:
        folder = folders.popleft()
        with contextlib.suppress(OSError):
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, MOST_ENTRIES_IN_FOLDER + 1))
            is_environment = any(each.name in ("pyvenv.cfg", "conda-meta") for each in entries)
            is_dataset = len(entries) > MOST_ENTRIES_IN_FOLDER
            if (is_environment or is_dataset) and folder != project:
                continue
            shadow.for_writing(folder)
            entries_left -= len(entries)
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if not entry.name.startswith(".") and not shadow.is_private(entry.path):
                        folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False) and os.access(entry, os.R_OK):
                    size_bytes = entry.stat().st_size
                    if size_bytes <= min(LARGEST_FILE_COPIED_BYTES, bytes_left):
                        bytes_left -= size_bytes
                        shadow.for_writing(entry.path)
