"""Every network, loss and function, against what the original programs computed."""

import numpy as np
import pytest
import torch
from einops import rearrange, repeat
from torch.testing import assert_close

from recipes import ftr
from recipes.inpainting.compat import checkpoints
from recipes.inpainting.loading import Pretrained, load_pretrained
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss, total, transformer_losses
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks import optimizations
from recipes.inpainting.networks.discriminator import Discriminator, functional_r1_gradient
from recipes.inpainting.networks.encoder import StructureEncoder, sinusoid_table
from recipes.inpainting.networks.generator import Generator, GuidedGenerator
from recipes.inpainting.networks.perceptual import Ade20kEncoder, PerceptualLoss
from recipes.inpainting.networks.transformer import StructureTransformer, complete_structure
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.maps import draw_lines, find_edges, find_edges_in_batch
from tests import references
from tests.inpainting.tiny import encode_hole
from tests.references import tap
from toolkit import Run, load_config, set_learning_rate
from toolkit.checkpoint.weights import load_weights
from toolkit.performance.options import Performance

pytestmark = pytest.mark.reference
PAPER = load_config(ftr.Config, "zits")
BUILDERS = {
    "generator": Generator,
    "encoder": lambda shape: StructureEncoder(shape, 64),
    "discriminator": Discriminator,
    "transformer": StructureTransformer,
    "upsampler": StructureUpsampler,
}


def pretrained(name):
    ((role, weights),) = checkpoints.networks_in(references.weights(f"inpainting/{name}")).items()
    return Pretrained(role, name, weights)


def network(name):
    given = pretrained(name)
    built = WireframeDetector() if given.role == "detector" else BUILDERS[given.role](given.shape())
    load_weights(built, given.weights, name)
    return built.eval()


def perceptual_loss(batch_statistics=False):
    encoder = Ade20kEncoder()
    load_weights(encoder, references.weights("inpainting/perceptual"), "perceptual")
    return PerceptualLoss(encoder, batch_statistics)


def case(name):
    return references.tensors(f"inpainting/{name}")


def batch_of(data):
    given = {key.removeprefix("input/"): one.float() for key, one in data.items()}
    batch = {"image": given["image"] / 255, "mask": given["mask"]} if "image" in given else given
    if "edge" in given:
        batch["structure"] = torch.cat([given["edge"], given["line"] / 255], 1)
        batch["distance"] = given["rel_pos"][:, None]
        batch["direction"] = rearrange(given["direct"], "b h w flag -> b flag h w")
    return batch


def close(actual, expected, channels=1, stride=1):
    actual = torch.cat(actual, 1) if isinstance(actual, tuple) else actual
    assert_close(actual[:, ::channels, ::stride, ::stride], expected, atol=1e-4, rtol=0)


def close_gradient(actual, expected):
    assert_close(actual, expected, atol=0.1 * expected.abs().max(), rtol=0)


def close_losses(losses, data, prefix):
    for key, value in losses.items():
        assert_close(
            value, data[prefix + key], rtol=1e-4, atol=0, msg=lambda text, key=key: f"{key}: {text}"
        )


def test_the_papers_preset_has_the_published_shapes():
    for name in ("lama_generator", "structure_encoder", "discriminator", "tsr", "ssu"):
        given = pretrained(name)
        assert given.shape() == getattr(PAPER, given.role)
    counts = {"lama_generator": 27_049_795, "tsr": 18_450_434, "ssu": 78_466}
    for name, count in counts.items():
        assert sum(one.numel() for one in network(name).parameters()) == count


@torch.no_grad()
@pytest.mark.parametrize("by_products", [False, True])
def test_lama_generator(by_products):
    data, generator = case("lama_generator"), network("lama_generator")
    if by_products:
        optimizations.use_real_fourier_transforms(generator)
        assert "forward" in vars(generator.middle[0].ffc1.ffc["convg2g"].fu)
    taps = tap(generator, "bn4", "middle.0.ffc1.ffc.convg2g.fu", "middle")
    close(generator(**batch_of(data)), data["output/prediction"])
    for name, output in taps.items():
        close(output, data[f"tap/{name}"], 4 if name.endswith("fu") else 8)


@torch.no_grad()
def test_big_lama_generator():
    data, generator = case("big_lama_generator"), network("big_lama_generator")
    taps = tap(generator, "bn4", "middle.0", "middle")
    close(generator(**batch_of(data)), data["output/prediction"])
    close(taps["bn4"].relu(), data["tap/model.4"], 8)
    close(taps["middle.0"], data["tap/model.5"], 8)
    close(taps["middle"], data["tap/model.23"], 8)
    assert sum(one.numel() for one in generator.parameters()) == 50_975_875


@torch.no_grad()
def test_structure_encoder():
    data, encoder = case("structure_encoder"), network("structure_encoder")
    batch, taps = batch_of(data), tap(encoder, "conv1", "bn4", "middle")
    embedding, *features = encoder(
        *(batch[k] for k in ("structure", "mask", "distance", "direction"))
    )
    for index, thinning in enumerate([(8, 3), (8, 3), (16, 1), (8, 1)]):
        close(features[index], data[f"output/feature{index}"], *thinning)
    close(embedding, data["output/distance_embedding"] + data["output/direction_embedding"], 8, 3)
    by_distance = encoder.embed_hole(batch["distance"], 0 * batch["direction"])
    close(by_distance, data["output/distance_embedding"], 8, 3)
    for name, output in taps.items():
        close(output, data[f"tap/{name}"], 8, 3 if name == "conv1" else 1)


def optimized(module):
    """With the optimisations that a GPU gets."""
    Performance(torch.device("cpu")).place(module)
    optimizations.widen_convolutions(module, pad_ends=isinstance(module, Discriminator))
    return module


@torch.no_grad()
@pytest.mark.parametrize("form", [lambda plain: plain, optimized], ids=["plain", "optimized"])
def test_ftr_generator(form):
    data = case("ftr_generator")
    generator = form(GuidedGenerator(network("ftr_generator"), network("structure_encoder")))
    taps = tap(generator.generator, "bn1", "bn4", "middle")
    close(generator(batch_of(data)), data["output/prediction"])
    for name, output in taps.items():
        close(output, data[f"tap/{name}"], 8, 3 if name == "bn1" else 1)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "tap_names"),
    [("discriminator", ("conv2", "bn5")), ("big_lama_discriminator", ("model1.0", "model4.1"))],
)
def test_discriminators(name, tap_names):
    data, discriminator = case(name), network(name)
    taps = tap(discriminator, "conv2", "bn5")
    logits, features = discriminator(data["input/image"] / 255)
    close(logits, data["output/logits"])
    for index, feature in enumerate(features):
        close(feature, data[f"output/feature{index}"], 16)
    for output, tap_name in zip(taps.values(), tap_names, strict=True):
        close(output, data[f"tap/{tap_name}"], 16)


@torch.no_grad()
def test_perceptual_network():
    data, loss = case("perceptual"), perceptual_loss()
    taps = tap(loss.network, "maxpool", "layer3.0")
    for number, feature in enumerate(loss.features(data["input/image"] / 255), 1):
        close(feature, data[f"output/layer{number}"], 16)
    close(taps["maxpool"], data["tap/maxpool"], 8)
    close(taps["layer3.0"], data["tap/layer3.0"], 32)


@torch.no_grad()
def test_ssu():
    data, upsampler = case("ssu"), network("ssu")
    taps = tap(upsampler, "convs.1", "convs.5")
    large, small = upsampler(data["input/line"] / 255)
    close(large, data["output/logits_2x"])
    close(small, data["output/logits_1x"])
    for name, output in taps.items():
        close(output, data[f"tap/{name}"], 16, 3)


@torch.no_grad()
def test_tsr():
    data, transformer = case("tsr"), network("tsr")
    image = repeat(data["input/image_half"] / 255, "b c h w -> b c (h 2) (w 2)")
    structure = torch.cat([data["input/edge"], data["input/line"] / 255], 1)
    mask = data["input/mask"].float()
    taps = tap(transformer, "conv4", "blocks.0", "blocks.1", "blocks.15")
    logits = transformer(image, mask, structure, mask)
    close(logits[:, :1], data["output/edge_logits"], 1, 5)
    close(logits[:, 1:], data["output/line_logits"], 1, 5)
    close_losses({"loss": total(transformer_losses(logits, structure, mask))}, data, "output/")
    for name, output in taps.items():
        maps = output if name == "conv4" else rearrange(output, "b h w c -> b c h w")
        close(maps, data[f"tap/{name}"], 32, 3)


def test_tsr_sampling():
    data, fed = case("tsr_sampling"), []

    def stand_in(image, hole, structure, unknown):
        fed.append(torch.cat([structure, unknown], 1))
        return torch.cat(
            [data[f"input/{kind}_logits"][len(fed) - 1] for kind in ("edge", "line")], 1
        )

    structure = torch.cat([data["input/edge"], data["input/line"] / 255], 1)
    done = complete_structure(stand_in, None, data["input/mask"].float(), structure, rounds=5)
    close(done, torch.cat([data["output/edge"], data["output/line"]], 1))
    expected = torch.cat([data[f"tap/{kind}_fed"] for kind in ("edge", "line", "mask")], 2)
    assert_close(torch.stack(fed), expected)


@torch.no_grad()
def test_wireframe_detector():
    data, detector = case("lsm_hawp"), network("lsm_hawp")
    image = data["input/image"].float()
    close(detector.backbone(image[:, :, :32])[0], data["output/maps_small"])
    close(detector.backbone(image)[0], data["output/maps"])
    taps = tap(detector, "backbone.layer3", "backbone.hg.0", "fc1")
    lines, scores, junctions = detector(image)
    for name, output in taps.items():
        close(output, data[f"tap/{name}"], 32, 3)
    assert_close(junctions, data["output/junctions"], atol=1e-4, rtol=0)
    assert_close(lines, data["output/lines"], atol=1e-4, rtol=0)
    assert_close(scores, data["output/scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", ["64x88", "200x304", "256x256", "336x272"])
def test_masking_positional_encoding(size):
    data = case(f"mpe_{size}")
    distance, direction = encode_hole(data["input/mask"].numpy() > 0)
    np.testing.assert_array_equal(distance, data["output/rel_pos"])
    np.testing.assert_array_equal(direction @ [1, 2, 4, 8], data["output/direct_bits"])


def test_sinusoid_table():
    table = case("mpe_table")["output/table"]
    assert_close(sinusoid_table(*table.shape), table, atol=1e-6, rtol=0)


def test_edges_and_line_drawing():
    data = {key: tensor.numpy() for key, tensor in case("sketch").items()}
    for sigma in (2, 3):
        edges = find_edges(data["input/image"], sigma)
        np.testing.assert_array_equal(edges, data[f"output/edge_sigma{sigma}"])
        image = torch.from_numpy(data["input/image"]).permute(2, 0, 1)[None].double() / 255
        np.testing.assert_array_equal(find_edges_in_batch(image, sigma)[0, 0], edges)
    segments = np.column_stack([data["input/lines"], data["input/scores"]])
    np.testing.assert_allclose(draw_lines(segments, 160, 160), data["output/line_map"], atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "is_optimized"), [("eval", False), ("train", False), ("train", True)]
)
def test_losses(mode, is_optimized):
    data, trains = case("losses"), mode == "train"
    discriminator, perceptual = network("discriminator").train(trains), perceptual_loss(trains)
    if is_optimized:
        discriminator, perceptual = optimized(discriminator), optimized(perceptual)
    image, mask = batch_of(data).values()
    prediction = (data["input/prediction"] / 255).requires_grad_()

    d_loss = DiscriminatorLoss(PAPER)
    if is_optimized:
        d_loss.r1_gradient = functional_r1_gradient
    losses = d_loss(discriminator, prediction, image, mask)
    close_losses({**losses, "dis_total": total(losses)}, data, f"output/{mode}/")
    total(losses).backward()
    close_gradient(discriminator.conv1[0].weight.grad, data[f"tap/{mode}/dis_grad_conv1"])

    g_loss = GeneratorLoss(load_config(ftr.Config, "zits", mode="test"))
    g_loss.perceptual = perceptual
    losses = g_loss(discriminator, prediction, image, mask)
    close_losses({**losses, "gen_total": total(losses)}, data, f"output/{mode}/")
    total(losses).backward()
    close_gradient(prediction.grad[:, :, ::2, ::2], data[f"tap/{mode}/gen_grad_prediction"])


def test_a_whole_ftr_step():
    data = case("ftr_step")
    torch.save(references.weights("inpainting/perceptual"), "ade20k.pth")
    losses = {"perceptual_network": "ade20k.pth", "perceptual_batch_statistics": True}
    with Run(load_config(ftr.Config, "zits", losses=losses, threads=1, plain=True)) as run:
        config = run.config
        model, discriminator = InpaintingModel.build(config), Discriminator(config.discriminator)
        weights = map(pretrained, ("ftr_generator", "structure_encoder", "discriminator"))
        networks = {**model.networks(), "discriminator": discriminator}
        load_pretrained({network.role: network for network in weights}, networks)
        optimizers = ftr.build_optimizers(model.generator, discriminator, config)
        set_learning_rate(optimizers[1], config.discriminator_lr)
        prepared = run.prepare(model.generator, discriminator, *optimizers)
        generator, encoder = model.generator.children()
        watched = [generator.convt4.weight, *(getattr(encoder, f"alpha{n}") for n in range(1, 7))]
        gradients, taps = {}, tap(model.generator, "generator")
        for index, parameter in enumerate(watched):
            parameter.register_hook(lambda grad, index=index: gradients.update({index: grad}))
        losses = ftr.update(
            *prepared,
            GeneratorLoss(config),
            DiscriminatorLoss(config),
            batch_of(data),
            run.accelerator,
        )

    assert len(losses) == 7
    close_losses(losses, data, "output/")
    close(taps["generator"], data["tap/prediction"], 1, 2)
    close_gradient(gradients[0], data["tap/grad_convt4"])
    close_gradient(torch.stack([gradients[n] for n in range(1, 7)]), data["tap/grad_alphas"])
