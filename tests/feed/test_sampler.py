import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from whyidle.feed import TokenBatchSampler

SETTINGS = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(64, 600),
        "num_replicas": st.integers(1, 5),
        "pad_to_multiple": st.sampled_from([1, 8]),
        "boundaries": st.none() | st.lists(st.integers(1, 64), max_size=4),
        "max_examples": st.none() | st.integers(2, 9),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 2**70),
    }
)
LENGTH = st.integers(0, 60)
LENGTHS = st.lists(LENGTH, min_size=5, max_size=200) | st.lists(
    st.tuples(LENGTH, LENGTH), min_size=5, max_size=200
)
SENTENCES = np.random.default_rng(0).gamma(4, 6, 100_000).astype(int) + 1


def on_each_rank(lengths, settings):
    with warnings.catch_warnings(record=True) as repeats:
        warnings.simplefilter("always")
        ranks = range(settings["num_replicas"])
        samplers = [TokenBatchSampler(lengths, rank=rank, **settings) for rank in ranks]
    assume(not repeats)
    return samplers


@given(LENGTHS, SETTINGS)
def test_coverage_budget_and_equal_steps(lengths, settings):
    samplers = on_each_rank(lengths, settings)
    for _ in range(2):
        ranks = [list(each) for each in samplers]
        assert {len(each) for each in (*ranks, *samplers)} == {len(ranks[0])}
        batches = [*itertools.chain(*ranks)]
        assert sorted(itertools.chain(*batches)) == [*range(len(lengths))]
        for batch in batches:
            padded = samplers[0].pad([[1] * np.max(lengths[index]) for index in batch])
            assert 0 < padded.size <= settings["max_tokens"]
            assert padded.shape[1] % settings["pad_to_multiple"] == 0
            assert len(batch) <= (settings["max_examples"] or len(batch))


@given(LENGTHS, SETTINGS, st.integers(0, 100), st.booleans())
def test_determinism_and_resuming(lengths, settings, stop, names_epochs):
    whole, stopped, resumed = (on_each_rank(lengths, settings)[-1] for _ in range(3))
    expected = [*whole, *whole, *whole]
    seen = [*stopped, *itertools.islice(stopped, stop % len(whole) + 1)]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    for epoch in (1, 2):
        if names_epochs:
            resumed.set_epoch(epoch)
        seen += resumed
    assert seen[: len(expected)] == expected


@given(st.lists(LENGTH, min_size=5, max_size=200), SETTINGS, st.integers(5, 80))
def test_streams(lengths, settings, pool_size):
    settings |= {"max_tokens": 600, "pool_size": pool_size, "length": lengths.__getitem__}
    with warnings.catch_warnings(record=True) as repeats:
        warnings.simplefilter("always")
        ranks = [
            list(TokenBatchSampler.stream(iter(range(len(lengths))), rank=rank, **settings))
            for rank in range(settings["num_replicas"])
        ]
    assume(not repeats)
    assert len(set(map(len, ranks))) == 1
    batches = [*itertools.chain(*ranks)]
    assert sorted(itertools.chain(*batches)) == [*range(len(lengths))]
    assert all(len(each) * max(lengths[index] for index in each) <= 600 for each in batches)


@pytest.mark.parametrize(("length", "size"), [(15, 273), (40, 102)])
@pytest.mark.parametrize("ranks", [1, 8])
def test_the_budget_is_for_each_rank(length, size, ranks):
    sizes = [len(each) for each in TokenBatchSampler([length] * 50_000, 4096, 0, ranks)]
    assert max(sizes) == np.median(sizes) == size


def test_batches_are_full_even_and_fresh_each_epoch():
    samplers = [TokenBatchSampler(SENTENCES, 4096, rank, 4) for rank in range(4)]
    ranks = [list(each) for each in samplers]
    tokens = np.array([[SENTENCES[batch].sum() for batch in each] for each in ranks])
    positions = sum(len(batch) * SENTENCES[batch].max() for each in ranks for batch in each)
    assert tokens.sum() / positions > 0.98
    assert np.mean(np.ptp(tokens, axis=0) / tokens.max(0)) < 0.01
    same = set(map(frozenset, ranks[0])) & set(map(frozenset, samplers[0]))
    assert len(same) < 3


def test_both_sides_of_a_translation_are_packed():
    target = (SENTENCES * np.random.default_rng(1).normal(1, 0.15, len(SENTENCES))).astype(int) + 1
    batches = list(TokenBatchSampler(SENTENCES, target_lengths=target))
    for side in (SENTENCES, target):
        assert side.sum() / sum(len(each) * side[each].max() for each in batches) > 0.92


def test_given_buckets_are_not_mixed():
    lengths = SENTENCES[:2000]
    for batch in TokenBatchSampler(lengths, 512, boundaries=[10, 20, 40, 200]):
        assert len(set(np.searchsorted([10, 20, 40], lengths[batch]))) == 1


def test_a_state_of_version_1_resumes_with_the_same_batches():
    sampler = TokenBatchSampler([(7 * n) % 11 + 1 for n in range(30)], 24, 1, 2, seed=5)
    sampler.load_state_dict(
        {
            "version": 1,
            "epoch": 3,
            "batches_done": 2,
            "lengths": 3589768102,
            "max_tokens": 24,
            "buckets": 1137751333,
            "num_replicas": 2,
            "seed": 5,
        }
    )
    assert list(sampler) == [[17, 28], [23, 12, 1], [8, 19, 11, 0, 22]]


def test_a_loader_with_workers_resumes_where_training_was():
    from torch.utils.data import DataLoader

    def loader():
        sampler = TokenBatchSampler(SENTENCES[:300], 256)
        return DataLoader(range(300), batch_sampler=sampler, num_workers=1, collate_fn=list)

    first, second = loader(), loader()
    seen = list(itertools.islice(first, 4))
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict(batches_done=4))
    assert seen + list(second) == list(loader().batch_sampler)


@pytest.mark.parametrize(("policy", "kept"), [("alone", [0, 1, 2]), ("skip", [0, 2])])
def test_an_example_over_the_budget_is_reported(policy, kept):
    with pytest.warns(UserWarning, match="example 1, with 99"):
        sampler = TokenBatchSampler([3, 99, 4], 16, too_long=policy)
    assert sampler.too_long == [1]
    assert sorted(itertools.chain(*sampler)) == kept


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([], {}, "empty"),
        ([3, -1], {}, r"lengths\[1\] is negative"),
        ([3, 4], {"target_lengths": [1]}, "2 lengths but 1 target_lengths"),
        ([3, 40], {"max_tokens": 39}, "max_tokens=39 is below .* example 1"),
        ([3, 33], {"max_tokens": 39, "pad_to_multiple": 8}, "with 40"),
        ([3], {"max_tokens": 0}, "max_tokens must be at least 1"),
        ([3.5], {}, "whole numbers"),
        ([[1, 2, 3], [4]], {}, "not the examples"),
        ([3], {"rank": 0, "num_replicas": 2}, "too few for 2 ranks"),
        ([3, 4], {"rank": 2, "num_replicas": 2}, "rank must be below"),
        ([3, 4], {"num_replicas": 2}, "Give rank too"),
    ],
)
def test_bad_input_names_its_cause(lengths, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        TokenBatchSampler(lengths, **options)


def test_another_samplers_state_is_refused():
    with pytest.raises(ValueError, match="other lengths"):
        TokenBatchSampler([3, 4]).load_state_dict(TokenBatchSampler([3, 5]).state_dict())


def test_it_needs_no_framework():
    code = (
        "import sys, whyidle.feed as f; f.TokenBatchSampler([1]); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
