from collections import namedtuple

import pytest
import torch

from whyidle.probe.adapters.pytorch.batches import BatchCounter

LENGTHS = torch.tensor([3, 10, 5, 6])
REAL = torch.arange(10) < LENGTHS[:, None]
WORDS = torch.arange(5, 45).reshape(4, 10)
LABELS = torch.tensor([1, 2, 1, 3])
FEATURES = WORDS[..., None].expand(4, 10, 6) * REAL[..., None].float()
Named = namedtuple("Named", "text lengths")

PADDED = {
    "attention mask": {"labels": LABELS, "input_ids": WORDS, "attention_mask": REAL.long()},
    "mask of the padding": (FEATURES, ~REAL),
    "named lengths": Named(WORDS, LENGTHS),
    "lengths after labels": [FEATURES, LABELS, LENGTHS],
    "pad id 0": (WORDS * REAL, LABELS),
    "pad id 99": (WORDS.masked_fill(~REAL, 99), LABELS),
    "padded on the left": ((WORDS * REAL).flip(1), LABELS),
    "time first": ((WORDS * REAL).t(), LABELS),
    "nested": ({"src": WORDS[..., None], "srclen": LENGTHS}, 0),
}


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("form", PADDED)
def test_real_tokens(form, batch_size):
    counts = BatchCounter().count(PADDED[form], batch_size)
    assert (counts.samples, counts.tokens, counts.positions) == (4, 24, 40)


def test_an_end_marker_and_class_labels_are_not_padding():
    ended = WORDS.clone()
    ended[:, -1] = 2
    counts = BatchCounter().count((ended, LABELS), 4)
    assert counts.tokens == counts.positions == 40


@pytest.mark.parametrize(
    ("batch", "batch_size", "samples"),
    [
        ([torch.zeros(3, 3, 8, 8), LABELS[:3]], 32, 3),
        (["a", "b", "c"], 32, 3),
        ([("a", "b", "c"), ("x", "y", "z")], 32, 3),
        ([torch.zeros(n + 1) for n in range(12)], 12, 12),
        ({"nodes": torch.zeros(500, 4)}, 16, 16),
        (torch.zeros(5, 4).to_sparse(), None, 5),
    ],
)
def test_samples_without_tokens(batch, batch_size, samples):
    counts = BatchCounter().count(batch, batch_size)
    assert (counts.samples, counts.positions) == (samples, 0)
