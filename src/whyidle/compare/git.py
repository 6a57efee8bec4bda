"""Reads an old revision's files from git, and writes nothing into the repository."""

import filecmp
import os
import subprocess
from pathlib import Path

from whyidle.model.errors import InputError
from whyidle.sandbox.revision import Revision

ABSENT_MODE, SUBMODULE_MODE = "000000", "160000"
# These would write under .git, run the user's programs, or download.
SETTINGS = (
    "core.splitIndex=false",
    "core.fsmonitor=",
    "core.hooksPath=/dev/null",
    "core.sparseCheckout=false",
    "lfs.fetchexclude=*",
)


def _git(folder: str, *arguments: str, given: str = "", **variables: str) -> str:
    command = ["git", *(word for each in SETTINGS for word in ("-c", each)), *arguments]
    variables = os.environ | variables | {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
    try:
        done = subprocess.run(
            command, cwd=folder, env=variables, input=os.fsencode(given), capture_output=True
        )
    except OSError as error:
        raise InputError(f"--since needs git, which could not be run: {error.strerror}.") from error
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise InputError(f"git {arguments[0]} failed in {folder}: {reason}")
    return os.fsdecode(done.stdout)


def find_commit(name: str) -> tuple[str, str]:
    """Return the repository that holds the working folder, and the commit of this name."""
    try:
        folder = _git(".", "rev-parse", "--show-toplevel").removesuffix("\n")
    except InputError as error:
        if "not a git repository" not in str(error):
            raise
        raise InputError(
            "--since needs a git repository, and this folder is in none. To compare with a copy "
            "of the old script, use --against 'python old.py'."
        ) from error
    try:
        commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except InputError as error:
        raise InputError(
            f"git knows no commit {name!r} here. Give a branch, a tag or a hash, and fetch it "
            "first if this clone is shallow."
        ) from error
    return folder, commit.strip()


def old_files(folder: str, commit: str, scratch: Path) -> Revision:
    """Check out under `scratch` the tracked files that were other at this commit."""
    listing = ("diff-index", "-z", "--raw", "--no-renames", "--ignore-submodules=none")
    fields = _git(folder, *listing, commit, "--").split("\0")
    files: dict[str, str | None] = {}
    wanted = []
    scratch.mkdir(parents=True, exist_ok=True)
    for number, (facts, name) in enumerate(zip(fields[::2], fields[1::2], strict=False)):
        old_mode, new_mode, old_hash, *_ = facts.removeprefix(":").split()
        path = os.path.join(folder, name)
        if old_mode == SUBMODULE_MODE:
            if not os.path.exists(os.path.join(path, ".git")):
                raise InputError(f"The old revision needs the submodule {name}, which is not here.")
            files |= old_files(path, old_hash, scratch / str(number)).files
        elif old_mode != ABSENT_MODE:
            wanted.append(name)
        elif new_mode != SUBMODULE_MODE:
            files[path] = None
    index, copies = {"GIT_INDEX_FILE": str(scratch / "index")}, scratch / "files"
    _git(folder, "read-tree", commit, given="", **index)
    # git does not look at a file that it was told to assume unchanged, or to skip.
    tracked = _git(folder, "ls-files", "-z", "-v").split("\0")
    unseen = {each[2:] for each in tracked if each[:1].islower() or each[:1] == "S"}
    unseen &= {*_git(folder, "ls-files", "-z", given="", **index).split("\0")} - {*wanted}
    wanted += (each for each in unseen if Path(folder, each).is_file())
    checkout = ("checkout-index", "-z", "--stdin", f"--prefix={copies}/")
    _git(folder, *checkout, given="\0".join(wanted), **index)
    for name in wanted:
        if not _is_same(copies / name, Path(folder, name)):  # git lists a file that was touched.
            files[os.path.join(folder, name)] = str(copies / name)
    return Revision(folder, files)


def _is_same(old: Path, new: Path) -> bool:
    if old.is_symlink() or not new.is_file() or old.stat().st_size != new.stat().st_size:
        return False
    return filecmp.cmp(old, new, shallow=False)
