"""Losses of runs with other batches, on one scale."""

from types import SimpleNamespace

import numpy as np
import pytest

from whyidle.model.trial import Checked
from whyidle.tune.losses import Training, final_losses


def training(size, final, is_summed, is_first_counted):
    """Its loss is a sum over each sentence's tokens, and is wild at first."""
    lengths = np.random.default_rng(0).integers(5, 20, 200)

    def part(per_token):
        counts = lengths[: len(per_token)]
        facts = Checked(sizes=[(size, size * int(each), 1) for each in counts])
        return SimpleNamespace(losses=per_token * counts * (size if is_summed else 1), facts=facts)

    first = part(np.full(3, 8.0))
    first.facts.sizes[0] = first.facts.sizes[0] if is_first_counted else (-1, -1, 1)
    trained = part(np.concatenate([[30, 5, 60, 8] * 2, np.full(192, final)]))
    return Training(first, trained, part(np.full(20, final)))


@pytest.mark.parametrize("is_first_counted", [True, False])
@pytest.mark.parametrize("is_summed", [True, False])
def test_a_larger_batch_gets_no_other_scale(is_summed, is_first_counted):
    plain, larger = (training(*each, is_summed, is_first_counted) for each in ((4, 6), (64, 18)))
    before, after = final_losses([plain], larger)
    assert after / before == pytest.approx(3, rel=0.05)
