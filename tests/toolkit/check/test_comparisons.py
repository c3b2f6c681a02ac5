"""The parts of `steadyloop check` that need no launch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from toolkit.check.differences import first_exact_difference, first_past_rounding
from toolkit.check.neutral import DROPOUT, NOISE, NeutralDraws
from toolkit.check.trace import Key, Trace, leaves, summarise


@given(st.integers(1, 5000), st.integers(0, 99))
def test_a_sketch_keeps_the_distance_between_two_arrays(size, seed):
    first, second = np.random.default_rng(seed).normal(size=(2, size))
    distance = np.linalg.norm(summarise(first).sketch - summarise(second).sketch)
    assert distance == pytest.approx(np.linalg.norm(first - second), rel=0.25)


def test_a_checksum_sees_one_bit_and_not_the_memory_layout():
    tensor = torch.randn(2, 3, 4, 4)
    moved = tensor.clone()
    moved[1, 2, 3, 3] = moved[1, 2, 3, 3].nextafter(torch.tensor(9.0))
    checksums = [
        summarise(value).checksum
        for value in (tensor, tensor.to(memory_format=torch.channels_last), moved)
    ]
    assert checksums[0] == checksums[1] != checksums[2]


def test_every_kind_of_batch_has_named_leaves():
    batch = {"boxes": [torch.ones(2, 4).bfloat16(), torch.ones(0, 4)], "ids": [1, 2], "text": "a"}
    sizes = {name: summarise(leaf).size for name, leaf in leaves(batch)}
    assert sizes == {"boxes.0": 8, "boxes.1": 0, "ids": 2, "text": 1}


def test_a_lazy_layer_is_empty_until_its_first_batch():
    state = nn.LazyBatchNorm1d().state_dict()
    assert [summarise(leaf).size for _, leaf in leaves(state)] == [0, 0, 0, 0, 1]


def gradients(*errors):
    return Trace(
        {
            Key("run", tick, "gradient", "weight"): summarise(np.array([1.0 + error, 0]))
            for tick, error in enumerate(errors, 1)
        }
    )


@pytest.mark.parametrize(
    ("errors", "jitter", "first_step"),
    [
        ([1e-6] * 4, 0, None),
        ([0, 1e-2, 0, 0], 0, None),
        ([0, 0, 0.2, 0], 0, 3),
        ([0, 1e-3, 1e-3, 1e-3], 0, 2),
        ([0, 1e-3, 1e-3, 1e-3], 1e-3, None),
        ([0.1] * 4, 1e-3, 1),
    ],
)
def test_a_gradient_is_wrong_if_far_off_once_or_further_than_rounding_in_most_steps(
    errors, jitter, first_step
):
    reference, jittered = gradients(0, 0, 0, 0), gradients(*[jitter] * 4)
    first = first_past_rounding(reference, [gradients(*errors)], ["gradient"], jittered)
    assert (first and first.key.tick) == first_step


@pytest.mark.parametrize(("scale", "first_step"), [(1, None), (1.02, 1), (0.98, 1)])
def test_a_wrong_scale_is_found_under_larger_rounding_errors(scale, first_step):
    rng = np.random.default_rng(0)
    exact = {Key("run", tick, "gradient", "w"): rng.normal(size=5000) for tick in range(1, 7)}

    def rounded(scale, error):
        noisy = {key: scale * one + rng.normal(0, error, 5000) for key, one in exact.items()}
        return Trace({key: summarise(gradient) for key, gradient in noisy.items()})

    first = first_past_rounding(
        rounded(1, 0), [rounded(scale, 0.02)], ["gradient"], rounded(1, 0.03)
    )
    assert (first and first.key.tick) == first_step


def test_the_earliest_exact_difference_on_any_process_is_found():
    reference = [gradients(0, 0, 0)] * 2
    first = first_exact_difference(reference, [gradients(0, 0, 1), gradients(0, 1e-12, 0)])
    assert (first.rank, first.key.tick) == (1, 2)
    assert first_exact_difference(reference, [gradients(0, 0, 0), gradients(0, 0)]).found is None


def test_neutral_draws_do_not_depend_on_the_batch_and_leave_a_private_generator_alone():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5, batch_first=True)
    tokens = torch.randn(4, 3, 8)

    def step(rows):
        with NeutralDraws() as draws:
            outputs = layer(rows + torch.randn_like(rows)) * torch.rand(len(rows), 1, 1)
            private = torch.rand(2, generator=torch.Generator().manual_seed(0))
        assert private[0] != private[1] and set(draws.used) == {DROPOUT, NOISE}
        return outputs

    torch.testing.assert_close(step(tokens)[2:], step(tokens[2:]))
