"""data.py KIND: writes pictures, sounds or sentences of a few classes into the working folder."""

import csv
import sys
from pathlib import Path

import numpy as np

draw = np.random.default_rng(0)


def pictures(suffix: str = "jpg") -> None:
    from PIL import Image

    rows, columns = np.mgrid[:480, :640].astype("f4")
    grain = draw.normal(0, 14, (960, 1280, 3)).astype("f4")
    for split, count in (("train", 600), ("val", 120)):
        for number in range(count):
            (folder := Path("pictures", split, str(label := number % 4))).mkdir(0o777, True, True)
            along = (rows, columns, rows + columns, rows - columns)[label]
            stripes = 30 * np.sin(along / draw.uniform(6, 14) + draw.uniform(0, 6))
            top, left = draw.integers(0, 480, 2)
            pixels = stripes[..., None] + draw.uniform(80, 170, 3)
            pixels += grain[top : top + 480, left : left + 640]
            picture = Image.fromarray(pixels.clip(0, 255).astype("u1"))
            picture.save(folder / f"{number}.{suffix}", quality=90, compress_level=1)


def png_pictures() -> None:
    pictures("png")


def sounds() -> None:
    import soundfile

    Path("sounds").mkdir()
    seconds = np.arange(10 * 22050) / 22050
    for number in range(600):
        pitch = 200 * 1.3 ** (number % 6) * draw.uniform(0.9, 1.1)
        wave = 0.1 * np.sin(2 * np.pi * pitch * seconds) + draw.normal(0, 0.1, len(seconds))
        soundfile.write(f"sounds/{number % 6}-{number}.flac", wave, 22050)


def sentences() -> None:
    moods = (["poor", "dull", "slow", "awful"], ["great", "fine", "lovely", "superb"])
    others = "the a film story was and quite rather very plot cast of with seems".split()  # noqa: SIM905
    for name, count in (("train", 640), ("test", 64)):
        rows = [("text", "label")]
        for number in range(count):
            words = [*draw.choice(others, draw.integers(5, 24)), *draw.choice(moods[number % 2], 3)]
            rows.append((" ".join(draw.permutation(words)), number % 2))
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
