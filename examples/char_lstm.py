"""A character LSTM with attention that generates text, in Keras, as in textgenrnn's case."""

import gc
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from shared import course, text

WINDOW = 40


class AttentionAverage(layers.Layer):
    """At each position, a weighted average of all those up to it."""

    def build(self, shape):
        self.query = self.add_weight(shape=(shape[-1], 1))

    def call(self, states, last_only=False):
        weights = ops.exp(5 * ops.tanh(ops.matmul(states, self.query)))
        if last_only:
            return ops.sum(weights * states, 1) / ops.sum(weights, 1)
        return ops.cumsum(weights * states, 1) / ops.cumsum(weights, 1)


def build(width: int) -> tuple[keras.Model, keras.Model]:
    """Two views of the same weights: the character after a window, and after each position."""
    window = keras.Input((WINDOW,), dtype="int32")
    found = [layers.Embedding(len(alphabet), 96)(window)]
    for _ in range(2):
        found.append(layers.LSTM(width, return_sequences=True)(found[-1]))
    states = layers.Concatenate()(found)
    attend, choose = AttentionAverage(), layers.Dense(len(alphabet))
    last = layers.Concatenate()([attend(states, last_only=True), found[-1][:, -1]])
    every = layers.Concatenate()([attend(states), found[-1]])
    return keras.Model(window, choose(last)), keras.Model(window, choose(every))


def as_reported():
    """Each window is encoded by itself, and teaches one character."""

    def batches():
        while True:
            windows, wanted = [], []
            for end in rng.integers(WINDOW, len(characters), 128):
                windows.append(alphabet.encode(characters[end - WINDOW : end]))
                wanted.append(alphabet.encode(characters[end])[0])
            yield np.array(windows, "int32"), np.array(wanted, "int32")

    next_character.compile(keras.optimizers.Adam(4e-3), LOSS)
    return next_character, batches(), 128


def tuned():
    """The text is encoded once, and a window teaches all forty of its characters."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.array(alphabet.encode(characters), "int32"), WINDOW + 1
    )
    size = 1024 if on_gpu() else 64

    def batches():
        while True:
            chosen = windows[rng.integers(len(windows), size=size)]
            yield chosen[:, :-1], chosen[:, 1:]

    every_character.compile(keras.optimizers.Adam(4e-3), LOSS)
    return every_character, batches(), size * WINDOW


def on_gpu() -> bool:
    return any(each.startswith(("gpu", "cuda")) for each in keras.distribution.list_devices())


class Clock(keras.callbacks.Callback):
    def __init__(self, targets_per_step: int) -> None:
        super().__init__()
        self.targets_per_step, self.targets = targets_per_step, 0

    def on_train_batch_end(self, batch, logs=None):
        if batch == 0:  # Compiling is start-up.
            self.course = course.Course(options)
            return
        self.targets += self.targets_per_step
        if self.course.is_validation_due():
            self.model.get_weights()  # JAX trains on a copy, which this brings back.
            self.course.validate(self.targets, validation_loss)
            self.targets, self.model.stop_training = 0, self.course.is_over


def validation_loss() -> float:
    return float(LOSS(checked[:, -1], next_character(checked[:, :-1])))


def generate(length: int) -> str:
    ids = checked[0, :-1].tolist()
    for _ in range(length):
        scores = next_character.predict_on_batch(np.array([ids[-WINDOW:]], "int32"))[0]
        ids.append(4 + int(np.argmax(2 * scores[4:] + rng.gumbel(size=len(scores) - 4))))
    return "".join(alphabet.tokens[each] for each in ids[WINDOW:])


parser = course.options(__doc__)
parser.add_argument("--file", type=Path, help="any text")
parser.add_argument("--generate", type=int, default=200, metavar="N", help="characters at the end")
options = parser.parse_args()
LOSS, rng = keras.losses.SparseCategoricalCrossentropy(from_logits=True), np.random.default_rng(0)
keras.utils.set_random_seed(0)
lines = text.read_lines(options.file) if options.file else text.built_in_lines()
characters, kept = ("\n".join(part) for part in text.held_out(lines))
if min(len(characters), len(kept)) <= WINDOW:
    sys.exit(f"The text is too short: a tenth of it must be over {WINDOW} characters.")
alphabet = text.Vocabulary([characters], 256)
ends = rng.integers(WINDOW, len(kept), 1024)
checked = np.array([alphabet.encode(kept[end - WINDOW : end + 1]) for end in ends], "int32")
next_character, every_character = build(options.width or 128)
model, batches, targets_per_step = tuned() if options.tuned else as_reported()
model.fit(batches, verbose=0, shuffle=False, callbacks=[Clock(targets_per_step)])
gc.collect()  # TensorFlow complains if it still holds the generator when Python ends.
print(generate(options.generate))
