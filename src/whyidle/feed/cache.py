"""The decoders' cache, for a job that runs without whyidle."""

import atexit
import contextlib
import functools
import os
import tempfile
import threading
from pathlib import Path

from whyidle.probe.core.ranks import is_one_of_several, place_in_job
from whyidle.probe.fixes.decoders import Decoders
from whyidle.probe.fixes.shared_store import ON, SharedStore

LINK_VARIABLE = "WHYIDLE_CACHE"  # So that a spawned worker finds its parent's.


@functools.cache
def cache_decoding() -> None:
    """Decode each picture or sound once, and share the result with all workers, ranks and epochs.

    Call it after the imports. The values stay the same, and augmentation still runs every time.
    """
    link = os.environ.get(LINK_VARIABLE)
    if link is None or not os.path.exists(link):
        link = os.environ[LINK_VARIABLE] = str(_private_folder() / _name_of_job())
        if (store := SharedStore.create(link)) is None:
            return
        store.set_state(ON)
        atexit.register(Path(link).unlink, missing_ok=True)
        threading.Thread(target=store.give_way, args=(threading.Event(),), daemon=True).start()
    Decoders(link).install()


def _private_folder() -> Path:
    """Return a folder that no other user can write, since the store's answers are trusted."""
    folder = Path(tempfile.gettempdir(), f"whyidle-cache-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    status = folder.lstat()
    is_own = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if is_own else Path(tempfile.mkdtemp(prefix="whyidle-cache-"))


def _name_of_job() -> str:
    return f"{os.getppid()}-{place_in_job()[2]}" if is_one_of_several() else str(os.getpid())
