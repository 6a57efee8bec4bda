"""What the jobs share. In each, `# blame` marks the line of the planted fault."""

import json
import random
import sys
import time

FAULT = "--fault" in sys.argv
WORDS = [f"word{number}" for number in range(500)]


def log(steps, samples_per_s):
    """The job's own figures, which whyidle's are compared with."""
    print("OWN", json.dumps([steps, samples_per_s]), flush=True)


class Clock:
    """For a library that logs no rate. Like whyidle, it leaves out the first steps."""

    def __init__(self):
        self.steps = self.samples = 0

    def tick(self, samples):
        self.steps += 1
        self.samples, self.end_s = self.samples + samples, time.monotonic()
        if self.steps == 24:
            self.samples, self.start_s = 0, self.end_s

    def log(self):
        log(self.steps, self.samples / (self.end_s - self.start_s))


def texts(count, words):
    choice = random.Random(0)
    return [" ".join(choice.choices(WORDS, k=words)) for _ in range(count)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<end>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


def pictures(folder, count, side):
    import numpy
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = numpy.random.randint(255, size=(16, 16, 3), dtype="uint8")
        Image.fromarray(pixels).resize((side, side)).save(folder / f"{number}.jpg")
