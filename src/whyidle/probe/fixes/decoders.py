"""Has known decoders of pictures and sound answer from a store, keyed by what they are given.

A decoder is a function of its bytes and its options, so the job gets the very same values.
"""

import contextlib
import enum
import functools
import hashlib
import io
import os
import pickle
import sys
from typing import Any, Callable, Dict, Optional, Tuple

from ..core.imports import after_import
from ..core.patches import lasting
from ..core.transparent import wraps
from .shared_store import FILLING, ON, SharedStore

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
PILLOW_MODES = ("L", "LA", "P", "RGB", "RGBA", "I;16")  # Whose raw bytes are all of a picture.
PILLOW_DECODER = "whyidle"
LARGEST_FILE_BYTES = 64 * 2**20

Reader = Callable[[], bytes]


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
        state = self.store.state if self.store else None
        return state if state in (FILLING, ON) else None

    def _look_up(self, read: Optional[Reader], options: Any) -> Tuple[Optional[bytes], Any]:
        """Return the stored answer, if there is one to use, and what stores a new one if needed."""
        with contextlib.suppress(Exception):  # The decoder will meet the same trouble.
            state, store = self._state(), self.store
            if state and store and read:
                content, has_room = read(), store.has_room()
                digest = hashlib.sha1(repr(options).encode())
                digest.update(content)
                found = store.get(digest.digest(), wants_bytes=state == ON)
                if found is None and has_room:
                    return None, functools.partial(_keep, store, digest.digest(), content)
                return found or None, None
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
            found, keep = self._look_up(read, (name, args[1:], sorted(kwargs.items())))
            if found:
                return _restored(pickle.loads(found))
            result = original(*args, **kwargs)
            if keep:
                keep(read, lambda: pickle.dumps(_storable(result), pickle.HIGHEST_PROTOCOL))
            return result

        return decode

    def _wrap_pillow(self, image_file: Any) -> None:
        class StoredDecoder(image_file.PyDecoder):  # type: ignore[misc]
            def decode(self, _buffer: Any) -> Tuple[int, int]:
                self.set_as_raw(self.args[0])
                return -1, 0

        image_file.Image.register_decoder(PILLOW_DECODER, StoredDecoder)
        original = image_file.ImageFile.load

        @wraps(original)
        def load(image: Any) -> Any:
            if not (getattr(image, "tile", None) and self._state() and _is_simple(image)):
                return original(image)
            with contextlib.ExitStack() as cleanup:
                tile, read, read_again = image.tile[0], *_readers_of(image.fp, cleanup)
                options = (image.mode, image.size, tuple(tile), image.decoderconfig)
                found, keep = self._look_up(read, (options, image_file.LOAD_TRUNCATED_IMAGES))
                if found:  # Pillow still reads the file's other parts, and closes it, as ever.
                    fields = (PILLOW_DECODER, tile[1], tile[2], (found,))
                    image.tile = [getattr(tile, "_make", tuple)(fields)]
                result = original(image)
                if keep:
                    keep(read_again, image.tobytes)
                return result

        lasting.replace(image_file.ImageFile, "load", load)


def _keep(store: SharedStore, key: bytes, content: bytes, read: Reader, answer: Reader) -> None:
    with contextlib.suppress(Exception):  # An answer of an unknown kind, or a lack of memory.
        if read() == content:  # The file may have been rewritten while it was decoded.
            store.put(key, answer())


def _is_simple(image: Any) -> bool:
    kind = "%s.%s" % (type(image).__module__, type(image).__name__)
    is_whole = len(image.tile) == 1 and tuple(image.tile[0][1]) == (0, 0, *image.size)
    is_still = not getattr(image, "is_animated", False)
    return kind in PILLOW_CLASSES and image.mode in PILLOW_MODES and is_whole and is_still


def _readers_of(file: Any, cleanup: contextlib.ExitStack) -> Tuple[Optional[Reader], Any]:
    """Return what reads an open file as its decoder will, and what reads it once it is closed."""
    if type(file) is io.BytesIO:
        return (functools.partial(bytes, file.getvalue()),) * 2
    if type(getattr(file, "raw", None)) is not io.FileIO or file.closed:
        return None, None
    size = os.fstat(file.fileno()).st_size

    def read() -> bytes:
        file.seek(0)  # Pillow seeks to the picture's data in any case.
        return bytes(file.read())

    with contextlib.suppress(OSError):
        copy = os.dup(file.fileno())
        cleanup.callback(os.close, copy)
        if 0 < size <= LARGEST_FILE_BYTES:
            return read, lambda: os.pread(copy, size + 1, 0)
    return None, None


def _reader_of(source: Any) -> Optional[Reader]:
    """Return what reads a path, or an array of bytes on the host."""

    def read_file() -> bytes:
        if not os.path.isfile(source) or os.path.getsize(source) > LARGEST_FILE_BYTES:
            raise OSError  # Reading a pipe would use it up.
        with open(source, "rb") as file:
            return os.path.splitext(os.fsencode(source))[1] + file.read()

    if isinstance(source, (str, os.PathLike)):
        return read_file
    if "uint8" not in str(getattr(source, "dtype", "")) or getattr(source, "ndim", 0) != 1:
        return None
    return lambda: bytes((source.numpy() if hasattr(source, "numpy") else source).tobytes())


def _is_option(value: Any) -> bool:
    is_type = isinstance(value, type) and value.__module__ in ("numpy", "builtins")
    return is_type or value is None or isinstance(value, (int, float, str, enum.Enum))


def _storable(value: Any) -> Any:
    """Describe an answer with its layout in memory, on which later arithmetic can depend."""
    if type(value) is tuple:
        return tuple(map(_storable, value))
    if type(value) in (int, float):
        return value
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    array, numpy = value.numpy() if is_tensor else value, sys.modules["numpy"]
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if type(array) is not numpy.ndarray or not array.transpose(order).flags.c_contiguous:
        raise TypeError
    layout = {"shape": array.shape, "dtype": array.dtype.str, "strides": array.strides}
    return {"layout": layout, "bytes": array.transpose(order).tobytes(), "is_tensor": is_tensor}


def _restored(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_restored, value))
    if type(value) is not dict:
        return value
    layout: Dict[str, Any] = value["layout"]
    array = sys.modules["numpy"].ndarray(buffer=value["bytes"], **layout)
    if not value["is_tensor"]:
        return array.copy("K")
    torch, strides = sys.modules["torch"], [each // array.itemsize for each in array.strides]
    fresh = torch.from_numpy(array.copy("K"))
    return torch.empty_strided(array.shape, strides, dtype=fresh.dtype, device="cpu").copy_(fresh)
