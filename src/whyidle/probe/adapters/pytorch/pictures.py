"""Notes how large the first few pictures are that each process decodes with Pillow."""

from typing import Any

from ...core import records
from ...core.patches import Patches, lasting
from ...core.transparent import wraps
from ...core.watch import Watch

MOST_NOTED = 32


def note_sizes(watch: Watch, image_file: Any) -> None:
    original, left, patches = image_file.ImageFile.load, MOST_NOTED, Patches()

    @wraps(original)
    def load(image: Any) -> Any:
        nonlocal left
        if left > 0 and getattr(image, "tile", None):  # It has none once it is decoded.
            left -= 1
            watch.journal.write(records.Decoded(int(image.size[0] * image.size[1])))
            if left <= 0:
                patches.undo()
        return original(image)

    patches.replace(image_file.ImageFile, "load", load)
    lasting.on_undo(patches.undo)
