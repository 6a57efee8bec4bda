"""Has known decoders of pictures and sound answer from a store, keyed by what they are given.

A decoder is a function of its bytes and its options, so the job gets the very same values.
"""

import contextlib
import enum
import functools
import hashlib
import io
import os
from typing import Any, Callable, Iterable, Iterator, Optional, Tuple

from ..core.clock import now_ns
from ..core.imports import after_import
from ..core.patches import lasting
from ..core.transparent import wraps
from . import answers
from .shared_store import FILLING, ON, SharedStore, Stored

LINK_NAME = "decoded"  # In the journals' folder.
FUNCTIONS = {
    "cv2": ("imread", "imdecode"),
    "torchvision.io.image": ("decode_image", "decode_jpeg", "decode_png", "decode_webp"),
    "soundfile": ("read",),
    "librosa.core.audio": ("load",),
    "torchaudio": ("load",),
}
# With these a call reads a part of its file, which is seldom asked for twice, or fills an array.
OTHER_OPTIONS = {
    "start",
    "stop",
    "frames",
    "offset",
    "duration",
    "frame_offset",
    "num_frames",
    "out",
}
PILLOW_CLASSES = ("PIL.JpegImagePlugin.JpegImageFile", "PIL.PngImagePlugin.PngImageFile")
# For each mode, the raw mode in which Pillow holds its pixels.
PILLOW_MODES = {"L": "L", "P": "P", "RGB": "RGBX", "RGBA": "RGBA", "I;16": "I;16"}
PILLOW_DECODER = "whyidle"
LARGEST_FILE_BYTES = 64 * 2**20

# Large temporary buffers make malloc return memory and fault it in again, for every sample.
PIECE_BYTES, KEPT_HEAP_BYTES = 2**16, 2**24

Reader = Callable[[], Iterable[bytes]]


class Decoders:
    def __init__(self, link: str) -> None:
        self.link = link  # To the store, once there is one.
        self.store: Optional[SharedStore] = None

    def install(self) -> None:
        after_import("PIL.ImageFile", self._wrap_pillow)
        for module, names in FUNCTIONS.items():
            after_import(module, functools.partial(self._wrap_functions, names))

    def _state(self) -> Optional[int]:
        """Return how the store is to be used, or None if it is not."""
        if self.store is None and os.access(self.link, os.F_OK):
            self.store = SharedStore.open(self.link)
            # Once malloc has freed a block this large, it keeps that much for the next picture.
            bytes(KEPT_HEAP_BYTES)
        state = self.store.state if self.store else None
        return state if state in (FILLING, ON) else None

    def _look_up(
        self, read: Optional[Reader], options: Any, restore: Callable[[Stored], Any]
    ) -> Tuple[Any, Any]:
        """Return the stored answer, if there is one to use, and what stores a new one if needed."""
        with contextlib.suppress(Exception):  # The decoder will meet the same trouble.
            state, store = self._state(), self.store
            if state and store and read:
                key = _key_of(options, read)
                found = store.find(key)
                if found is None and store.has_room():
                    return None, functools.partial(_keep, store, key, options)
                return restore(found) if found and state == ON else None, None
        return None, None

    def _wrap_functions(self, names: Tuple[str, ...], module: Any) -> None:
        for original in filter(None, (getattr(module, name, None) for name in names)):
            wrapper = self._wrap(original)
            # TorchScript is to compile the original.
            wrapper.__prepare_scriptable__ = functools.partial(getattr, wrapper, "__wrapped__")
            lasting.replace_everywhere(original, wrapper)

    def _wrap(self, original: Any) -> Any:
        name = "%s.%s" % (getattr(original, "__module__", ""), original.__name__)

        @wraps(original)
        def decode(*args: Any, **kwargs: Any) -> Any:
            options = [*args[1:], *kwargs.values()]
            is_plain = args and all(map(_is_option, options)) and not OTHER_OPTIONS & set(kwargs)
            read = _reader_of(args[0]) if is_plain and self._state() else None
            call = (name, args[1:], sorted(kwargs.items()))
            found, keep = self._look_up(read, call, answers.restored)
            if found is not None:
                return found
            result = original(*args, **kwargs)
            if keep:
                keep(read, functools.partial(answers.stored, result))
            return result

        return decode

    def _wrap_pillow(self, image_file: Any) -> None:
        class NoDecoder(image_file.PyDecoder):  # type: ignore[misc]
            def decode(self, _buffer: Any) -> Tuple[int, int]:
                return -1, 0

        image_file.Image.register_decoder(PILLOW_DECODER, NoDecoder)
        original = image_file.ImageFile.load

        @wraps(original)
        def load(image: Any) -> Any:
            if not (getattr(image, "tile", None) and self._state() and _is_simple(image)):
                return original(image)
            with contextlib.ExitStack() as cleanup:
                tile, read, read_again = image.tile[0], *_readers_of(image.fp, cleanup)
                options = (image.mode, image.size, tuple(tile), image.decoderconfig)
                call = (options, image_file.LOAD_TRUNCATED_IMAGES)
                found, keep = self._look_up(read, call, Stored.read)
                if found:  # Pillow still reads the file's other parts, and closes it, as ever.
                    with contextlib.suppress(TypeError):  # Pillow before 8.1 takes other arguments.
                        image.im = image_file.Image.core.map_buffer(
                            found, image.size, "raw", 0, (image.mode, 0, 1)
                        )
                        fields = (PILLOW_DECODER, tile[1], tile[2], ())
                        image.tile = [getattr(tile, "_make", tuple)(fields)]
                result = original(image)
                if keep:
                    keep(read_again, lambda: [image.tobytes("raw", PILLOW_MODES[image.mode])])
                return result

        def export_to_arrow(image: Any, *args: Any, **kwargs: Any) -> Any:
            image.load()
            image.im = image.im.copy()  # Pillow 11 crashes on pixels that it did not allocate.
            return image_file.Image.Image.__arrow_c_array__(image, *args, **kwargs)

        lasting.replace(image_file.ImageFile, "load", load)
        if hasattr(image_file.ImageFile, "__arrow_c_array__"):
            lasting.replace(image_file.ImageFile, "__arrow_c_array__", export_to_arrow)


def _key_of(options: Any, read: Reader) -> bytes:
    digest = hashlib.sha1(repr(options).encode())
    for piece in read():
        digest.update(piece)
    return digest.digest()


def _pieces(file: Any) -> Iterator[bytes]:
    return iter(functools.partial(file.read, PIECE_BYTES), b"")


def _keep(store: SharedStore, key: bytes, options: Any, read: Reader, answer: Any) -> None:
    with contextlib.suppress(Exception):  # An answer of an unknown kind, or a lack of memory.
        began_ns = now_ns()
        if _key_of(options, read) == key:  # The file may have been rewritten while it was decoded.
            store.put(key, answer(), began_ns)


def _is_simple(image: Any) -> bool:
    kind = "%s.%s" % (type(image).__module__, type(image).__name__)
    is_whole = len(image.tile) == 1 and tuple(image.tile[0][1]) == (0, 0, *image.size)
    is_still = not getattr(image, "is_animated", False)
    return kind in PILLOW_CLASSES and image.mode in PILLOW_MODES and is_whole and is_still


def _readers_of(file: Any, cleanup: contextlib.ExitStack) -> Tuple[Optional[Reader], Any]:
    """Return what reads an open file as its decoder will, and what reads it once it is closed."""
    if type(file) is io.BytesIO:
        return (functools.partial(list, [file.getvalue()]),) * 2
    if type(getattr(file, "raw", None)) is not io.FileIO or file.closed:
        return None, None
    size = os.fstat(file.fileno()).st_size

    def read() -> Iterator[bytes]:
        file.seek(0)  # Pillow seeks to the picture's data in any case.
        return _pieces(file)

    with contextlib.suppress(OSError):
        copy = os.dup(file.fileno())
        cleanup.callback(os.close, copy)
        if 0 < size <= LARGEST_FILE_BYTES:
            return read, lambda: (
                os.pread(copy, PIECE_BYTES, at) for at in range(0, size + 1, PIECE_BYTES)
            )
    return None, None


def _reader_of(source: Any) -> Optional[Reader]:
    """Return what reads a path, or an array of bytes on the host."""

    def read_file() -> Iterator[bytes]:
        if not os.path.isfile(source) or os.path.getsize(source) > LARGEST_FILE_BYTES:
            raise OSError  # Reading a pipe would use it up.
        with open(source, "rb") as file:
            yield os.path.splitext(os.fsencode(source))[1]
            yield from _pieces(file)

    if isinstance(source, (str, os.PathLike)):
        return read_file
    if "uint8" not in str(getattr(source, "dtype", "")) or getattr(source, "ndim", 0) != 1:
        return None
    return lambda: [(source.numpy() if hasattr(source, "numpy") else source).tobytes()]


def _is_option(value: Any) -> bool:
    is_type = isinstance(value, type) and value.__module__ in ("numpy", "builtins")
    return is_type or value is None or isinstance(value, (int, float, str, enum.Enum))
