import random
from itertools import islice

import cv2
import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toolkit import Clock, SkipSample, UserError, infinite_loader
from toolkit.data.loader import evaluation_loader
from toolkit.data.sampling import SampleOrder, local_offsets


def take(count, *arguments, **options):
    return [batch.tolist() for batch in islice(infinite_loader(*arguments, **options), count)]


def augment(item, draw):
    """With each generator that a user's transform might reach for."""
    return item + draw.rng.random() + random.random() + np.random.rand() + torch.rand(()).item()


@given(st.integers(1, 50), st.integers(0, 99), st.integers(0, 10**9))
def test_each_pass_is_a_permutation(size, seed, epoch):
    order = SampleOrder(size, seed)
    assert sorted(order[epoch * size + offset] for offset in range(size)) == list(range(size))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
def test_processes_share_out_each_micro_batch(count, accumulate, each):
    size = count * accumulate * each
    shares = np.array([local_offsets(size, accumulate, rank, count) for rank in range(count)])
    by_micro_batch = np.concatenate(np.split(shares, accumulate, axis=1), axis=None)
    assert by_micro_batch.tolist() == list(range(size))


@given(st.integers(1, 12), st.integers(1, 9), st.integers(0, 6))
def test_starting_anywhere_continues_the_same_stream(size, batch_size, start):
    clock = Clock(batch_size)
    whole = take(start + 2, range(size), clock, augment)
    clock.tick(start)
    assert take(2, range(size), clock, augment) == whole[start:]


def test_a_far_position_reads_only_its_own_samples():
    clock, draws = Clock(2), []
    clock.tick(10**12)
    take(1, range(7), clock, lambda item, draw: draws.append((draw.step, draw.position)) or item)
    assert draws == [(10**12, 2 * 10**12), (10**12, 2 * 10**12 + 1)]


def test_seeds_and_streams_differ_but_workers_do_not():
    expected = take(4, range(9), Clock(4), augment)
    assert take(4, range(9), Clock(4), augment, workers=2) == expected
    assert take(4, range(9), Clock(4), augment, seed=1) != expected
    assert take(4, range(9), Clock(4), augment, stream="quick") != expected


def test_loading_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), random.getstate()
    take(2, range(9), Clock(4), augment)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_a_hub_style_dataset_smaller_than_the_batch():
    table = datasets.Dataset.from_dict({"x": [0, 1, 2]})
    assert sorted(next(infinite_loader(table, Clock(6)))["x"].tolist()) == [0, 0, 1, 1, 2, 2]


def test_opencv_has_no_threads_in_workers():
    cv2.setNumThreads(4)
    assert take(1, range(2), Clock(1), lambda *_: cv2.getNumThreads(), workers=1) == [[1]]


def refuse_odd(item, _):
    if item % 2:
        raise SkipSample(f"{item} is odd")
    return item


def test_unusable_samples_are_replaced_in_training_and_left_out_of_evaluation(capsys):
    batches = take(6, range(4), Clock(2), refuse_odd)
    assert set(np.ravel(batches)) == {0, 2}
    assert capsys.readouterr().err.count("3 is odd") == 1
    assert take(6, range(4), Clock(2), refuse_odd) == batches
    evaluated = [indices for indices, _ in evaluation_loader(range(5), refuse_odd, batch_size=3)]
    assert evaluated == [[0, 2], [4]]


def test_data_with_nothing_usable_is_one_plain_error():
    with pytest.raises(
        UserError, match=r"^100 samples in a row were unusable. The last: 1 is odd$"
    ):
        take(1, [1], Clock(1), refuse_odd, workers=1)
