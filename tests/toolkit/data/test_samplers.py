from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import Clock, SkipSample, UserError, infinite_loader
from toolkit.data import LengthGrouped, Mix, Weighted

SEEDS = st.integers(0, 99)
WEIGHTS = st.lists(st.sampled_from([0, 0.1, 1, 2.5, 7]), min_size=1, max_size=4).filter(any)


@given(WEIGHTS, SEEDS)
def test_weighted_rows_come_in_proportion(weights, seed):
    row_at = Weighted(range(len(weights)), weights).order(seed, "train", 1)
    shares = np.bincount(list(map(row_at, range(5000))), minlength=len(weights)) / 5000
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert not shares[np.equal(weights, 0)].any()


@given(WEIGHTS, SEEDS, st.integers(0, 10**15))
def test_every_stretch_of_a_mix_has_its_proportions(weights, seed, start):
    mix = Mix([[source] * (source + 2) for source in range(len(weights))], weights)
    row_at = mix.order(seed, "train", 1)
    counts = Counter(mix[row_at(position)] for position in range(start, start + 64))
    for source, weight in enumerate(weights):
        assert abs(counts[source] - 64 * weight / sum(weights)) <= len(weights) * bool(weight)


@given(WEIGHTS, SEEDS)
def test_each_dataset_of_a_mix_goes_through_whole_passes(weights, seed):
    mix = Mix([[(source, row) for row in range(3)] for source in range(len(weights))], weights)
    drawn = [mix[row] for row in map(mix.order(seed, "train", 1), range(60))]
    for wanted in range(len(weights)):
        rows = [row for source, row in drawn if source == wanted]
        assert all(sorted(rows[n : n + 3]) == [0, 1, 2] for n in range(0, len(rows) - 2, 3))


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5), SEEDS, st.integers(0, 10**9))
def test_each_grouped_pass_is_a_permutation(size, batch_size, pool, seed, epoch):
    row_at = LengthGrouped(range(size), np.arange(size) % 7 + 1, pool).order(seed, "", batch_size)
    assert sorted(row_at(epoch * size + offset) for offset in range(size)) == list(range(size))


def test_grouping_saves_padding_in_every_pass():
    lengths = np.random.default_rng(0).integers(1, 100, 403)
    grouped = LengthGrouped(lengths, lengths)
    batches = np.array(list(islice(infinite_loader(grouped, Clock(8)), 150)))
    assert batches.sum() / (8 * batches.max(1).sum()) > 0.95
    assert 0.3 < (np.diff(batches.max(1)) > 0).mean() < 0.7


@pytest.mark.parametrize(
    "samples",
    [
        Weighted(range(9), range(9)),
        Mix([range(5), Weighted(range(5, 9), [1, 2, 3, 4])], [1, 3]),
        LengthGrouped(range(9), range(9)),
    ],
)
@given(st.integers(1, 5), st.integers(0, 6))
def test_starting_anywhere_continues_the_same_order(samples, batch_size, start):
    def take(count, seed=0):
        loader = infinite_loader(samples, clock, seed=seed, collate=list)
        return list(islice(loader, count))

    clock = Clock(batch_size)
    whole = take(start + 9)
    clock.tick(start)
    assert take(9) == whole[start:] != take(9, seed=1)


def test_a_substitute_never_has_weight_zero():
    def refuse_one(row, _):
        if row == 1:
            raise SkipSample("one")
        return row

    mix = Mix([Weighted(range(3), [0, 1, 1]), [7]], [1, 0])
    assert set(next(infinite_loader(mix, Clock(40), refuse_one)).tolist()) == {2}


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, np.nan]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(UserError, match="weights"):
        Weighted(range(2), weights)
