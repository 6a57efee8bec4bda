import time
from pathlib import Path

from shared import FAULT, log, pictures
from ultralytics import YOLO
from ultralytics.data.dataset import YOLODataset

for part, count in (("train", 512), ("val", 8)):
    pictures(Path("shapes/images", part), count, 96)
    Path("shapes/labels", part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Path("shapes/labels", part, f"{number}.txt").write_text("0 .3 .3 .3 .3\n1 .7 .7 .4 .4\n")
folder = Path("shapes").resolve()
Path("shapes.yaml").write_text(
    f"path: {folder}\ntrain: images/train\nval: images/val\nnames: [a, b]"
)
read = YOLODataset.__getitem__


def read_remotely(dataset, index):
    time.sleep(0.02)  # blame
    return read(dataset, index)


if FAULT:
    YOLODataset.__getitem__ = read_remotely
model, updates = YOLO("yolo11n.yaml"), []
model.add_callback("on_train_end", lambda trainer: updates.append(trainer.ema.updates))
model.train(
    data="shapes.yaml",
    imgsz=128,
    batch=8,
    nbs=16,
    epochs=3,
    device="cpu",
    workers=0,
    mosaic=0,
    amp=False,
    plots=False,
    pretrained=False,
    val=False,
)
ends_s = [float(row.split(",")[1]) for row in model.trainer.csv.read_text().splitlines()[1:]]
log(updates[0], 512 / (ends_s[1] - ends_s[0]))  # The first epoch warms up, and the last validates.
