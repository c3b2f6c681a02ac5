"""The fast forms of the networks compute what the plain ones do."""

import numpy as np
import pytest
import torch
from skimage.measure import label
from torch.testing import assert_close

from recipes.inpainting.batched_edges import _joined, find_edges_in_batch
from recipes.inpainting.guidance import with_guidance
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.fourier import FourierUnit, fourier_matrices
from recipes.inpainting.networks.layers import ThinConv
from recipes.inpainting.networks.shapes import DiscriminatorShape
from recipes.inpainting.samples import to_floats
from recipes.inpainting.sketches import find_edges, resize
from recipes.inpainting.structure import Structure
from tests.inpainting.tiny import box_hole, tiny_config
from toolkit.data.photos import built_in_photos
from toolkit.performance.options import Performance


def output_and_gradients(network, compute):
    network.zero_grad()
    outputs = compute()
    sum(one.square().sum() for one in outputs).backward()
    return outputs, [one.grad for one in network.parameters()]


@pytest.mark.parametrize("channels", [(4, 16), (16, 3)])
def test_a_widened_convolution(channels):
    conv, maps = ThinConv(*channels).double(), torch.rand(2, channels[0], 9, 12).double()
    expected = output_and_gradients(conv, lambda: [conv(maps)])
    conv.widened = True
    assert_close(output_and_gradients(conv, lambda: [conv(maps)]), expected)


@pytest.mark.parametrize("side", [5, 8])
def test_the_fourier_transform_as_a_matrix(side):
    unit, maps = FourierUnit(3), torch.randn(2, 3, side, side)
    expected = output_and_gradients(unit, lambda: [unit(maps)])
    unit.matrices = fourier_matrices(side)
    assert_close(output_and_gradients(unit, lambda: [unit(maps)]), expected, atol=1e-3, rtol=1e-4)


def test_the_written_out_slope_is_autograds():
    critic = Discriminator(DiscriminatorShape(3)).double()
    image = torch.rand(2, 3, 33, 40).double().requires_grad_()

    def by_autograd():
        logits, _ = critic(image)
        return logits, *torch.autograd.grad(logits.sum(), image, create_graph=True)

    expected = output_and_gradients(critic, by_autograd)
    critic.widened = True
    assert_close(output_and_gradients(critic, lambda: critic.logits_and_slope(image)), expected)


@pytest.mark.parametrize("sigma", [0, 1.5, 3])
@pytest.mark.parametrize("has_hole", [False, True])
def test_batched_edges_are_scikit_images(sigma, has_hole):
    photos = built_in_photos()
    rgbs = np.stack([resize(photos[index].rgb(), 96, 128) for index in (0, 3, 5, 14)])
    holes = np.stack([box_hole(96, 128)] * 4) & has_hole
    expected = [find_edges(rgb, sigma, hole) for rgb, hole in zip(rgbs, holes, strict=True)]
    batch = to_floats({"image": torch.from_numpy(rgbs), "mask": torch.from_numpy(holes)})
    found = find_edges_in_batch(batch["image"], sigma, batch["mask"] if has_hole else None)
    # Rounding decides the ties.
    assert (found[:, 0].numpy() != expected).sum() <= 0.002 * np.sum(expected)


@pytest.mark.parametrize("shape", ["serpent", "noise"])
def test_the_fixed_rounds_follow_the_longest_chains(shape):
    weak = np.random.default_rng(0).random((256, 256)) < 0.42  # Where chains begin to span it.
    if shape == "serpent":
        weak[0::2], weak[1::2] = True, False
        weak[1::4, -1] = weak[3::4, 0] = True
    labels = label(weak)
    largest = labels == np.bincount(labels[weak]).argmax()
    strong = np.zeros_like(weak)
    strong.flat[np.flatnonzero(largest)[-1]] = True
    joined = _joined(torch.from_numpy(weak)[None], torch.from_numpy(strong)[None])
    assert np.array_equal(joined[0], largest)


def test_guidance_never_waits_for_the_device():
    config = tiny_config()
    with torch.device("meta"):  # Which has no values to read.
        structure = Structure(config)
        sides = {"": 48, "small_": 32, "square_": 256}
        batch = {
            prefix + key: torch.empty(4, channels, side, side)
            for prefix, side in sides.items()
            for key, channels in (("image", 3), ("mask", 1), ("lines", 1))
        }
    guided = with_guidance(batch, 2, structure, config, 0, Performance(torch.device("cpu")))
    assert guided["sketch"].shape == (4, 2, 48, 48)
