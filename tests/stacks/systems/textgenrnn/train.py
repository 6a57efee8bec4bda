"""Fine-tunes the weights that ship with textgenrnn. Usage: train.py BATCH [EPOCHS]"""

import os
import sys

from textgenrnn import textgenrnn

os.makedirs("out", exist_ok=True)
os.chdir("out")  # textgenrnn writes its weights in the working folder.
textgenrnn().train_from_file(
    "../data/text.txt",
    batch_size=int(sys.argv[1]),
    num_epochs=int(sys.argv[2]) if len(sys.argv) > 2 else 1,
    gen_epochs=0,
)
