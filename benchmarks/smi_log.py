"""How fast, and in how much memory, a 51 MB log of nvidia-smi is read.

smi_log.py [OTHER_SRC]: in turn with the whyidle in that folder, such as an earlier release's `src`.
"""

import datetime
import random
import sys
import tempfile

from reading import EXPLAIN, in_turn

HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB]\n"


def main() -> None:
    rng, at = random.Random(0), datetime.datetime(2026, 1, 1)
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as log:
        log.write(HEADER)
        while log.tell() < 51e6:
            at += datetime.timedelta(seconds=1)
            for index in range(8):
                figures = f"{rng.randrange(101)} %, {rng.randrange(30000, 40000)} MiB, 40960 MiB"
                log.write(f"{at:%Y/%m/%d %H:%M:%S}.00{index}, {index}, NVIDIA A100, {figures}\n")
        log.flush()
        others = {src: ["env", f"PYTHONPATH={src}", *EXPLAIN, log.name] for src in sys.argv[1:]}
        in_turn({"whyidle": [*EXPLAIN, log.name], **others}, rounds=3)


if __name__ == "__main__":
    main()
