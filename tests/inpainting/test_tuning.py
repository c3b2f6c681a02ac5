"""The fast forms of the networks compute what the plain ones do."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from recipes import ftr
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.fourier import FourierUnit, fourier_matrices
from recipes.inpainting.networks.layers import ThinConv
from recipes.inpainting.networks.shapes import DiscriminatorShape
from tests.harness import final_weights, metrics
from tests.inpainting.tiny import photo_folder, tiny_config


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


def test_a_compiled_run_follows_the_plain_one(monkeypatch):
    # Traced whole, but without the code generator, which would take minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    common = {
        "lama": True,
        "steps": 2,
        "data": photo_folder("photos", 4),
        "generator.blend": False,
    }
    ftr.train(tiny_config(path="plain", plain=True, **common))
    ftr.train(tiny_config(path="tuned", compile=True, **common))
    assert metrics("tuned")[0] == pytest.approx(metrics("plain")[0], rel=1e-4)
    assert metrics("tuned")[1] == pytest.approx(metrics("plain")[1], rel=1e-2)
    assert final_weights("tuned").keys() == final_weights("plain").keys()
