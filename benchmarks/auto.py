"""What `run --auto` gains and costs, by the job's own clock over its whole training loop.

The jobs mostly wait, as a host does for storage or a GPU, so that a busy machine moves them little.
"""

import argparse
import statistics
import subprocess
import sys

JOB = """
import hashlib, sys, time, torch
kind, steps, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
torch.set_num_threads(1)
class Rows(torch.utils.data.Dataset):
    rows = torch.randn(32 * steps, 64)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        if kind != "healthy":
            time.sleep(0.002)
        return self.rows[index] + torch.rand(()) if kind == "augmenting" else self.rows[index]
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1))
optimizer, began_s = torch.optim.Adam(model.parameters()), time.monotonic()
for batch in torch.utils.data.DataLoader(Rows(), 32, True, num_workers=workers):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
print(time.monotonic() - began_s, hashlib.sha1(weights).hexdigest())
"""
AUTO = [sys.executable, "-m", "whyidle", "run", "--auto", "--allow"]
# For each part: the job, its steps, the workers of the run that it is compared with, and --allow.
PARTS = {
    "one-minute": ("slow", 750, 0, "numerics"),
    "five-minute": ("slow", 3750, 8, "numerics"),
    "healthy": ("healthy", 5000, 0, "exact"),
    "augmenting": ("augmenting", 750, 0, "exact"),
}


def train(prefix: list[str], *arguments: object) -> tuple[float, str]:
    command = [*prefix, sys.executable, "-c", JOB, *map(str, arguments)]
    seconds, checksum = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return float(seconds), checksum.decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        kind, steps, workers, allowed = PARTS[name]
        rounds = [
            (train([], kind, steps, workers), train([*AUTO, allowed, "--"], kind, steps, 0))
            for _ in range(options.rounds)
        ]
        ratio = statistics.median(other[0] / auto[0] for other, auto in rounds)
        is_identical = all(other[1] == auto[1] for other, auto in rounds)
        print(
            f"{name}: {ratio:.3f}× the speed with {workers} workers by hand; "
            f"identical weights: {is_identical}; seconds:",
            *(f"{other[0]:.1f} to {auto[0]:.1f};" for other, auto in rounds),
            flush=True,
        )


if __name__ == "__main__":
    main()
