"""The optimised networks compute what the plain ones do."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skimage.measure import label
from torch import nn
from torch.testing import assert_close

from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks import optimizations
from recipes.inpainting.networks.discriminator import (
    Discriminator,
    functional_r1_gradient,
    r1_gradient,
)
from recipes.inpainting.networks.layers import FourierConv, FourierUnit, conv7x7
from recipes.inpainting.networks.optimizations import fourier_matrices
from recipes.inpainting.networks.shapes import DiscriminatorShape
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.performance import optimize_for_inference
from recipes.inpainting.structure.guidance import StructureRestorer, training_inputs
from recipes.inpainting.structure.maps import _hysteresis, find_edges, find_edges_in_batch, resize
from tests.inpainting.tiny import box_hole, picture, tiny_config
from toolkit.data.photos import built_in_photos
from toolkit.performance.options import Performance


def output_and_gradients(network, compute):
    network.zero_grad()
    outputs = compute()
    sum(one.square().sum() for one in outputs).backward()
    return outputs, [one.grad for one in network.parameters()]


@pytest.mark.parametrize("channels", [(4, 16), (16, 3)])
def test_a_widened_convolution(channels):
    conv, maps = conv7x7(*channels).double(), torch.rand(2, channels[0], 9, 12).double()
    expected = output_and_gradients(conv, lambda: [conv(maps)])
    optimizations.widen_convolutions(conv)
    assert "forward" in vars(conv)
    assert_close(output_and_gradients(conv, lambda: [conv(maps)]), expected)


@pytest.mark.parametrize("side", [5, 8])
def test_the_fourier_transform_as_a_matrix(side):
    unit, maps = FourierUnit(3), torch.randn(2, 3, side, side)
    expected = output_and_gradients(unit, lambda: [unit(maps)])
    before = copy.deepcopy(unit.state_dict()), torch.get_rng_state()
    optimizations.use_fourier_matrices(unit, fourier_matrices(side))
    assert_close((unit.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
    assert "forward" in vars(unit)
    assert_close(output_and_gradients(unit, lambda: [unit(maps)]), expected, atol=1e-3, rtol=1e-4)


def test_the_optimizations_trace_without_a_graph_break():
    discriminator, layer = Discriminator(DiscriminatorShape(2)), FourierConv(2, 4)
    optimizations.widen_convolutions(discriminator, pad_ends=True)
    optimizations.use_fourier_matrices(layer, fourier_matrices(4))
    image, halves = torch.rand(2, 3, 32, 32), torch.rand(2, 6, 4, 4).split([2, 4], 1)
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def compute():
        return functional_r1_gradient(discriminator, image), layer(halves)

    assert_close(torch.compile(compute, fullgraph=True, backend=backend)(), compute())
    assert not any("rfft2" in target for target in targets)


class DoubledConv(nn.Conv2d):
    def forward(self, maps):
        return 2 * super().forward(maps)


CONV_EDITS = {
    "subclass": lambda conv: setattr(conv, "__class__", DoubledConv),
    "spectral norm": nn.utils.parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "hook": lambda conv: conv.register_forward_hook(lambda _, __, output: output.tanh()),
}


def edited_twins(build, edit):
    twins = []
    for _ in range(2):
        torch.manual_seed(0)
        twins.append(build())
        edit(twins[-1])
    return twins


@pytest.mark.parametrize("edit", CONV_EDITS.values(), ids=CONV_EDITS)
def test_optimizations_step_aside_for_an_edited_convolution(edit):
    plain, fast = edited_twins(lambda: conv7x7(4, 8), edit)
    optimizations.widen_convolutions(fast)
    maps = torch.randn(2, 4, 8, 8)
    assert torch.equal(fast(maps), plain(maps))

    plain, fast = edited_twins(lambda: FourierUnit(4), lambda unit: edit(unit.conv_layer))
    optimizations.use_fourier_matrices(fast, fourier_matrices(8))
    assert torch.equal(fast(maps), plain(maps))

    layer = FourierConv(4, 4).eval()
    before, _ = layer((maps, maps))
    edit(layer.ffc["convl2l"])
    assert not torch.allclose(layer((maps, maps))[0], before)


DISCRIMINATOR_EDITS = {
    "none": lambda _: None,
    "norm": lambda network: setattr(network, "bn3", nn.GroupNorm(2, 12)),
    **{name: lambda network, edit=edit: edit(network.conv3) for name, edit in CONV_EDITS.items()},
}


@pytest.mark.parametrize("edit", DISCRIMINATOR_EDITS.values(), ids=DISCRIMINATOR_EDITS)
def test_the_functional_r1_gradient_is_autograds_and_updates_the_same_buffers(edit):
    plain, fast = edited_twins(lambda: Discriminator(DiscriminatorShape(3)), edit)
    plain, fast, image = plain.double(), fast.double(), torch.rand(2, 3, 37, 32).double()
    optimizations.widen_convolutions(fast, pad_ends=True)
    expected = output_and_gradients(plain, lambda: r1_gradient(plain, image))
    assert_close(output_and_gradients(fast, lambda: functional_r1_gradient(fast, image)), expected)
    assert_close(fast.state_dict(), plain.state_dict())


def test_the_fourier_forms_step_aside_for_an_edited_forward(monkeypatch):
    forward = FourierUnit.forward
    monkeypatch.setattr(FourierUnit, "forward", lambda unit, maps: forward(unit, maps) + maps)
    unit, maps = FourierUnit(3), torch.randn(2, 3, 8, 8)
    optimizations.use_fourier_matrices(unit, fourier_matrices(8))
    optimizations.use_real_fourier_transforms(unit)
    assert torch.equal(unit(maps), forward(unit, maps) + maps)


def test_a_wide_generator_gets_widened_convolutions_and_fills_as_the_plain_one_does():
    plain = InpaintingModel.build(tiny_config(lama=True, generator={"width": 64, "blend": False}))
    fast = optimize_for_inference(copy.deepcopy(plain), Performance(torch.device("cpu")))
    assert "forward" in vars(fast.generator.generator.conv1)
    inputs = picture(0, 48, 56)[None], box_hole(48, 56)[None]
    assert np.abs(fast.fill(*inputs)[0].astype(int) - plain.fill(*inputs)[0]).max() <= 1


def test_restoring_structure_skips_the_upsamplers_auxiliary_head():
    restorer, calls = StructureRestorer(tiny_config()), []
    for name, child in restorer.upsampler.named_children():
        child.register_forward_hook(lambda *_, name=name: calls.append(name))
    restorer.restore(np.zeros((1, 64, 64, 3), np.uint8), box_hole(64, 64)[None])
    assert calls == ["convs"]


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
    joined = _hysteresis(torch.from_numpy(weak)[None], torch.from_numpy(strong)[None])
    assert np.array_equal(joined[0], largest)


def test_guidance_never_waits_for_the_device():
    config = tiny_config()
    with torch.device("meta"):  # Which has no values to read.
        structure = StructureRestorer(config)
        sides = {"": 48, "small_": 32, "square_": 256}
        batch = {
            prefix + key: torch.empty(4, side, side, channels)
            for prefix, side in sides.items()
            for key, channels in (("image", 3), ("mask", 1), ("lines", 1))
        }
    run = SimpleNamespace(config=config, clock=SimpleNamespace(step=1), offsets=[0, 1, 4, 5])
    guided = training_inputs(batch, structure, run, Performance(torch.device("cpu")))
    assert guided["structure"].shape == (4, 2, 48, 48)
