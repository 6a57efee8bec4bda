"""What default `run --auto` gains on augmented pictures, against a cache that is made by hand.

One picture is rewritten in mid-run. The part `half` shows the job so little free memory that only
half of its pictures fit, which needs `unshare`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

DATA = Path(__file__).with_name("everyday_jobs") / "data.py"
JOB = """
import glob, hashlib, shutil, sys, time, torch
from PIL import Image
from torchvision import transforms
workers, count, is_by_hand, epochs = map(int, sys.argv[1:])
names = sorted(glob.glob("pictures/train/*/*"))[:count]
shutil.copy(names[1], names[0])
augment = transforms.Compose(
    [transforms.RandomResizedCrop(64, (0.1, 0.3)), transforms.RandomHorizontalFlip()]
)
def load(name):
    return Image.open(name).convert("RGB")
class Pictures:
    def __len__(self):
        return count
    def __getitem__(self, index):
        return transforms.functional.to_tensor(augment(kept[index] if kept else load(names[index])))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(8, 1, 4))
optimizer, began_s = torch.optim.SGD(model.parameters(), 0.01), time.monotonic()
kept = [*map(load, names)] if is_by_hand else []
loader = torch.utils.data.DataLoader(Pictures(), 12, True, num_workers=workers)
for epoch in range(epochs):
    if epoch == epochs // 2:
        shutil.copy(names[2], names[0])
        halfway_s = time.monotonic()
    for batch in loader:
        optimizer.zero_grad()
        (model(batch) - batch.mean()).square().mean().backward()
        optimizer.step()
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
print(time.monotonic() - began_s, time.monotonic() - halfway_s, hashlib.sha1(weights).hexdigest())
"""
AUTO = [sys.executable, "-m", "whyidle", "run", "--auto", "--"]
PICTURE_KIB, CACHE_SHARE = 1200, 0.4
# For each part: what data.py is to write, the workers, and the pictures that are used.
PARTS = {
    "jpeg": ("pictures", 0, 600),
    "jpeg-workers": ("pictures", 2, 600),
    "png": ("png_pictures", 0, 300),
    "png-workers": ("png_pictures", 2, 300),
    "half": ("png_pictures", 0, 300),
}


def train(folder: Path, prefix: list[str], *arguments: object) -> tuple[float, float, str]:
    command = [*prefix, sys.executable, "job.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=True, text=True)
    whole_s, second_half_s, weights = done.stdout.split()
    return float(whole_s), float(second_half_s), weights


def with_room_for(pictures: int, folder: Path) -> list[str]:
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = f"MemAvailable: {round(pictures * PICTURE_KIB / CACHE_SHARE)} kB"
    (folder / "meminfo").write_text("\n".join(free if "MemAvail" in n else n for n in lines))
    return ["unshare", "-rm", "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "sh"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--epochs", type=int, default=24)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        for name in options.parts:
            data, workers, count = PARTS[name]
            if not (folder := Path(top, data)).exists():
                folder.mkdir()
                subprocess.run([sys.executable, DATA, data], cwd=folder, check=True)
                (folder / "job.py").write_text(JOB)
            limit = with_room_for(count // 2, folder) if name == "half" else []
            plain, auto, by_hand = (
                train(folder, prefix, workers, count, is_by_hand, options.epochs)
                for prefix, is_by_hand in (([], 0), (limit + AUTO, 0), ([], 1))
            )
            whole, later = ((plain[n] - auto[n]) / (plain[n] - by_hand[n]) for n in (0, 1))
            print(
                f"{name}: {plain[0] / auto[0]:.2f}×, and {plain[0] / by_hand[0]:.2f}× by hand; "
                f"{whole:.0%} of the time saved, of {plain[0]:.0f} s, and {later:.0%} in the "
                f"second half; identical weights: {plain[2] == auto[2]}",
                flush=True,
            )


if __name__ == "__main__":
    main()
