"""Points the job's file operations at the shadow. The kernel refuses whatever this misses."""

import builtins
import errno
import functools
import io
import os
import sys
from os import access, lstat, readlink, scandir
from os import stat as status_of
from typing import Any, Callable, Dict, Iterator, Optional, Tuple

from ..adapters import FILE_FUNCTIONS
from ..core.imports import after_import
from ..core.patches import lasting
from . import incidents
from .shadow import Shadow, physical

Args = Tuple[Any, ...]
Keywords = Dict[str, Any]
# What a call does to a path: only read it, change its entry in a folder, edit it, or replace it.
READS, RELINKS, EDITS, OVERWRITES = range(4)
Use = Callable[[Args, Keywords], int]

LARGEST_MAP_COPIED_BYTES = 256 * 2**20
_OWN_ERRORS = (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EOVERFLOW)

_OS_FUNCTIONS = {
    READS: "listdir statvfs getxattr listxattr",
    RELINKS: "mkdir mkfifo mknod remove unlink",
    EDITS: "chdir chmod chown rmdir truncate utime setxattr removexattr",
}


def _argument(args: Args, kwargs: Keywords, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _by_mode(position: int) -> Use:
    def use(args: Args, kwargs: Keywords) -> int:
        mode = str(_argument(args, kwargs, position, "mode", "r"))
        if "w" in mode:
            return OVERWRITES
        return RELINKS if "x" in mode else EDITS if "a" in mode or "+" in mode else READS

    return use


def _by_flags(args: Args, kwargs: Keywords) -> int:
    flags = _argument(args, kwargs, 1, "flags", 0)
    if flags & os.O_EXCL and not flags & os.O_DIRECTORY:
        return RELINKS
    if flags & os.O_TRUNC:
        return OVERWRITES
    return EDITS if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) else READS


def _always(use: int) -> Use:
    return lambda args, kwargs: use


# These open their files in compiled code: module, class, function, the path's place and name.
_NATIVE = (
    *[(*row[:-1], _always(OVERWRITES if row[-1] == "w" else READS)) for row in FILE_FUNCTIONS],
    ("cv2", "", "imwrite", 0, "filename", _always(OVERWRITES)),
    ("h5py", "File", "__init__", 1, "name", _by_mode(2)),
    ("sqlite3.dbapi2", "", "connect", 0, "database", _always(EDITS)),
    ("safetensors", "", "safe_open", 0, "filename", _always(READS)),
    ("cv2", "", "imread", 0, "filename", _always(READS)),
    ("pyarrow", "", "memory_map", 0, "path", _by_mode(1)),
    ("pyarrow.parquet", "ParquetWriter", "__init__", 1, "where", _always(OVERWRITES)),
)


class _Builtin:
    """Like the built-in function that it replaces, it binds to no class and pickles by name."""

    def __init__(self, module: Any, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self.__module__, self._name, self._call = module.__name__, name, call

    def __call__(*args: Any, **kwargs: Any) -> Any:
        return args[0]._call(*args[1:], **kwargs)

    def __reduce__(self) -> str:
        return self._name


class Diversion:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def install(self) -> None:
        builtins.open = self._replace(io, "open", self._diverted(io.open, 0, "file", _by_mode(1)))
        self._replace(os, "open", self._diverted(os.open, 0, "path", _by_flags))
        for use, names in _OS_FUNCTIONS.items():
            for name in names.split():
                self._replace(os, name, self._diverted(getattr(os, name), 0, "path", _always(use)))
        for name in ("rename", "replace"):
            self._replace(os, name, functools.partial(self._move, getattr(os, name)))
        self._replace(os, "link", functools.partial(self._link, os.link))
        self._replace(os, "symlink", functools.partial(self._symlink, os.symlink))
        self._replace(os, "access", self._access)
        self._replace(os, "stat", self._stat)
        self._replace(os, "lstat", functools.partial(self._stat, follow_symlinks=False))
        self._replace(os, "readlink", self._readlink)
        self._replace(os, "scandir", self._scandir)
        after_import("numpy", _map_large_files_privately)
        after_import("pyarrow.util", self._divert_arrow)
        for row in _NATIVE:
            after_import(row[0], functools.partial(self._divert_native, *row[1:]))

    def _replace(self, module: Any, name: str, call: Callable[..., Any]) -> Any:
        original, replacement = getattr(module, name), _Builtin(module, name, call)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(replacement)
        lasting.replace(module, name, replacement)
        # Before 3.11, pathlib keeps its own references, and a .pth file may have imported it.
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
        for kept in [
            key for key, value in getattr(accessor, "__dict__", {}).items() if value is original
        ]:
            lasting.replace(accessor, kept, replacement)
        return replacement

    def _divert_native(
        self, holder: str, function: str, position: int, name: str, use: Use, module: Any
    ) -> None:
        try:
            owner = functools.reduce(getattr, filter(None, holder.split(".")), module)
            original = getattr(owner, function)
        except AttributeError:
            return
        lasting.replace(owner, function, self._diverted(original, position, name, use))

    def _divert_arrow(self, util: Any) -> None:
        """Most paths reach Arrow's C++ through this function, which does not say what for."""
        as_text = util._stringify_path

        def locate(path: Any) -> Any:
            text = as_text(path)
            # Any other may be a path in an object store.
            if not (text.startswith("/") and os.path.isdir("/" + text.split("/")[1])):
                return text
            return self._locate(text, READS if os.path.isfile(text) else EDITS)

        lasting.replace(util, "_stringify_path", locate)

    def _locate(self, path: Any, use: int, dir_fd: Optional[int] = None) -> Any:
        try:
            return self._in_shadow(path, use, dir_fd)
        except Exception as error:
            # The others are what the job's own call would have met.
            if getattr(error, "errno", None) in _OWN_ERRORS and not isinstance(error, ValueError):
                incidents.record(self._shadow.scratch, "failed at %s (%s)" % (path, error))
            raise

    def _in_shadow(self, path: Any, use: int, dir_fd: Optional[int]) -> Any:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return path
        given = text = os.fsdecode(path)
        if text == ":memory:" or text.startswith("file:"):
            return path
        if dir_fd is not None:
            text = os.path.join(readlink("/proc/self/fd/%d" % dir_fd), text)
        if use == READS:
            found = self._shadow.for_reading(text)
        else:
            found = self._shadow.for_writing(text, follow=use != RELINKS, keep=use == EDITS)
        if found == given:
            return path
        return os.fsencode(found) if isinstance(path, bytes) else found

    def _diverted(self, original: Any, position: int, name: str, use: Use) -> Callable[..., Any]:
        @functools.wraps(original)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            path = _argument(args, kwargs, position, name)
            # An opener makes its own call of os.open, and may ignore the path altogether.
            if path is None or kwargs.get("opener"):
                return original(*args, **kwargs)
            found = self._locate(path, use(args, kwargs), kwargs.get("dir_fd"))
            if len(args) > position:
                args = (*args[:position], found, *args[position + 1 :])
            else:
                kwargs[name] = found
            result = original(*args, **kwargs)
            if found is not path and type(_raw_file(result)) is io.FileIO:
                _raw_file(result).name = os.fspath(path)
            return result

        return diverted

    def _move(
        self, move: Any, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        source = self._locate(src, RELINKS, src_dir_fd)
        target = self._locate(dst, RELINKS, dst_dir_fd)
        for path in (source, target):
            if self._is_stand_in(path) and os.path.isdir(path):
                self._locate(path, EDITS)
        try:
            move(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # An overlay cannot rename a folder of the user's, nor early Landlock move any file.
            import shutil

            if os.path.isdir(source):
                shutil.copytree(source, target, symlinks=True)
                shutil.rmtree(source)
            else:
                shutil.copy2(source, target)
                os.unlink(source)

    def _link(
        self,
        link: Any,
        src: Any,
        dst: Any,
        src_dir_fd: Any = None,
        dst_dir_fd: Any = None,
        **_: Any,
    ) -> None:
        link(self._locate(src, EDITS, src_dir_fd), self._locate(dst, RELINKS, dst_dir_fd))

    def _symlink(
        self, symlink: Any, src: Any, dst: Any, target_is_directory: Any = False, dir_fd: Any = None
    ) -> None:
        target = self._locate(src, READS) if os.path.isabs(src) else src
        symlink(target, self._locate(dst, RELINKS, dir_fd))

    def _is_stand_in(self, path: Any) -> bool:
        text = os.fsdecode(path)
        if self._shadow.stands_in_for(text) is None:
            return False
        # A link reached through a stand-in is one of the user's own.
        return physical(text).startswith(self._shadow.scratch)

    def _access(self, path: Any, mode: int, dir_fd: Any = None, **options: Any) -> bool:
        # The real file may be on a read-only mount now, but a write would go to a copy.
        return access(self._locate(path, READS, dir_fd), mode & ~os.W_OK, **options)

    def _stat(self, path: Any, dir_fd: Any = None, follow_symlinks: bool = True) -> Any:
        found = self._locate(path, READS, dir_fd)
        return status_of(found) if follow_symlinks or self._is_stand_in(found) else lstat(found)

    def _readlink(self, path: Any, dir_fd: Any = None) -> Any:
        found = self._locate(path, READS, dir_fd)
        if self._is_stand_in(found):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
        return readlink(found)

    def _scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = "/proc/self/fd/%d" % path if isinstance(path, int) else self._locate(path, READS)
        shown = "" if isinstance(path, int) else os.fspath(path)
        with scandir(folder) as entries:
            return _Listing([_Entry(each, shown, self._is_stand_in) for each in entries])


def _map_large_files_privately(numpy: Any) -> None:
    """memmap opens for writing unless told otherwise, which would copy a whole dataset."""
    create = numpy.memmap.__new__

    @functools.wraps(create)
    def new(
        kind: Any,
        filename: Any,
        dtype: Any = numpy.uint8,
        mode: str = "r+",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_path = isinstance(filename, (str, os.PathLike))
        if mode == "r+" and is_path and os.path.getsize(filename) > LARGEST_MAP_COPIED_BYTES:
            mode = "c"
        return create(kind, filename, dtype, mode, *args, **kwargs)

    lasting.replace(numpy.memmap, "__new__", staticmethod(new))


def _raw_file(file: Any) -> Any:
    """Return the raw file under one of Python's own file objects, judged by its exact type."""
    file = file.buffer if type(file) is io.TextIOWrapper else file
    is_buffered = type(file) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
    return file.raw if is_buffered else file


class _Entry:
    """A folder's entry under the path that the job asked for, with stand-ins seen through."""

    def __init__(self, entry: Any, folder: Any, is_stand_in: Callable[[Any], bool]) -> None:
        self.name, self.path = entry.name, os.path.join(folder, entry.name)
        self._entry = entry
        self._hidden = entry.is_symlink() and is_stand_in(entry.path)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and not self._hidden

    def is_dir(self, follow_symlinks: bool = True) -> Any:
        return self._entry.is_dir(follow_symlinks=follow_symlinks or self._hidden)

    def is_file(self, follow_symlinks: bool = True) -> Any:
        return self._entry.is_file(follow_symlinks=follow_symlinks or self._hidden)

    def stat(self, follow_symlinks: bool = True) -> Any:
        return self._entry.stat(follow_symlinks=follow_symlinks or self._hidden)


class _Listing:
    def __init__(self, entries: Any) -> None:
        self._entries: Iterator[_Entry] = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_error: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
