import runpy
import time

from textgenrnn import model_training

encode = model_training.process_sequence


def encode_slowly(*args):
    time.sleep(0.006)  # blame
    return encode(*args)


model_training.process_sequence = encode_slowly
runpy.run_path("train.py")
