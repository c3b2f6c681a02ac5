"""The networks against the original's outputs, and what the original got wrong."""

import dataclasses

import numpy as np
import pytest
import torch
from einops import repeat
from hypothesis import given
from hypothesis import strategies as st

from recipes.volumes import Config
from recipes.volumes.compat.checkpoints import renamed, without_unused
from recipes.volumes.config import ModelConfig
from recipes.volumes.losses import segmentation_losses
from recipes.volumes.networks.network import Network, draw_noise, parameter_groups, sincos_table
from recipes.volumes.performance import predictor
from tests import references
from toolkit import load_config
from toolkit.checkpoint.weights import load_weights
from toolkit.performance.options import Performance

TINY = ModelConfig(
    window=(32, 48, 64),
    depth=12,
    prune_ratio=0.6,
    prune_after=(2, 5, 8),
    completion_width=36,
    completion_depth=2,
    completion_heads=3,
    decoder="patch8_pooled",
    features=4,
)
BRATS = {"window": (32, 32, 32), "prune_ratio": 0.75, "decoder": "patch8"}
BRATS |= {"completion_width": 48, "completion_depth": 1, "completion_heads": 4}
# The model, its channels and outputs, and the stride of the stored logits.
MODELS = {
    "tiny_sparse": (TINY, 1, 5, 5),
    "tiny_brats": (dataclasses.replace(TINY, **BRATS), 4, 3, 3),
    "tiny_dense": (dataclasses.replace(TINY, prune_ratio=0), 1, 5, 3),
    "tiny_dense_p16": (dataclasses.replace(TINY, prune_ratio=0, decoder="patch16"), 1, 5, 3),
    "btcv_sparse": (load_config(Config, "btcv").model, 1, 14, 7),
    "btcv_dense": (load_config(Config, "btcv_dense").model, 1, 14, 7),
}


def original(name, **changes):
    config, channels, outputs, _ = MODELS[name]
    with torch.device("meta"):
        network = Network(dataclasses.replace(config, **changes), channels, outputs)
    weights = {
        renamed(key): value for key, value in references.weights(f"segmentation/{name}").items()
    }
    load_weights(network.to_empty(device="cpu"), without_unused(weights, config.share_scorer), name)
    return network


def image_of(saved):
    if "input/image" in saved:
        return saved["input/image"].float()
    coarse = repeat(saved["input/coarse"].float(), "b c x y z -> b c (x 4) (y 4) (z 4)")
    return coarse + saved["input/fine"].float().tile(8, 8, 8)[..., :96, :96, :96]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.reference
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference_matches_the_original(name):
    saved, network = references.tensors(f"segmentation/{name}"), original(name).eval()
    scorers = [f"encoder.scorers.{stage}" for stage in range(3)]
    is_sparse, stride = network.config.is_sparse, MODELS[name][3]
    taps = references.tap(network, "encoder", *(["completion", *scorers] if is_sparse else []))
    logits = network(image_of(saved))
    assert_close(logits[..., 1::stride, 1::stride, 1::stride], saved["output/logits"])
    assert_close(logits.mean((2, 3, 4)), saved["output/logits_mean"])

    thinned = np.s_[:, ::7, ::11] if name.startswith("btcv") else np.s_[:]
    if not is_sparse:
        assert_close(taps["encoder"][-1][thinned], saved["tap/encoded"])
        return
    groups = taps["encoder"]
    for stage, scorer in enumerate(scorers):
        kept = torch.cat([group.patches for group in groups[stage + 1 :]], 1)
        assert kept.sort().values.tolist() == saved[f"tap/kept_{stage}"].tolist()
        assert_close(taps[scorer].sort().values, saved[f"tap/scores_{stage}"].sort().values)
    assert_close(taps[scorers[0]], saved["tap/scores_0"])
    for tokens, patches, expected in zip(*groups[-1], saved["tap/survivors"], strict=True):
        assert_close(torch.cat([tokens[:1], tokens[1:][patches.argsort()]]), expected)
    assembled = network.completion.assemble(groups)[thinned]
    assert_close(assembled[..., :: 2 if name == "tiny_sparse" else 1], saved["tap/assembled"])
    assert_close(taps["completion"][thinned], saved["tap/completed"])


@pytest.mark.reference
def test_the_loss_and_its_gradients_match_the_original():
    saved = references.tensors("segmentation/tiny_sparse_train")
    network = original("tiny_sparse", temperature=0.7).double().train()
    gumbel = torch.zeros(2, 3, 192, dtype=torch.float64)
    present = [torch.arange(192).expand(2, -1), saved["tap/kept_0"], saved["tap/kept_1"]]
    for stage, patches in enumerate(present):
        gumbel[:, stage].scatter_(1, patches.long(), saved[f"input/gumbel_{stage}"].double())
    labels = repeat(saved["input/label_coarse"], "b ... x y z -> b ... (x 4) (y 4) (z 4)")
    target = labels.view(2, 1, 32, 48, 64) == torch.arange(5).view(5, 1, 1, 1)

    taps = references.tap(network, "encoder")
    logits = network(saved["input/image"].double(), gumbel=gumbel)
    losses = segmentation_losses(logits, target, Config())
    losses["loss"].backward()

    assert taps["encoder"][-1].patches.sort().values.tolist() == saved["tap/kept_2"].tolist()
    assert losses["loss"].item() == pytest.approx(saved["output/loss"].item(), abs=1e-5)
    assert losses["dice_loss"].item() == pytest.approx(saved["output/dice_term"].item(), abs=1e-5)
    gradients = {key[9:]: value for key, value in saved.items() if key.startswith("tap/grad/")}
    assert gradients
    for key, expected in gradients.items():
        actual = network.get_parameter(renamed(key)).grad.float()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.mark.reference
def test_the_optimized_predictor_matches_the_original():
    saved, performance = (
        references.tensors("segmentation/tiny_sparse"),
        Performance(torch.device("cpu")),
    )
    logits = predictor(performance.place(original("tiny_sparse")).eval(), performance)(
        image_of(saved)
    )
    stride = MODELS["tiny_sparse"][3]
    assert_close(logits[..., 1::stride, 1::stride, 1::stride], saved["output/logits"])


@pytest.mark.reference
def test_the_position_table_matches_the_original():
    expected = references.tensors("segmentation/pipeline")["output/sincos_table"]
    # Each axis has a third of the channels, whose first takes one value per position.
    width = expected.shape[-1]
    grid = [len(channel.unique()) for channel in expected[0, 1:, :: width // 3].T]
    torch.testing.assert_close(sincos_table(grid, width), expected)


def test_token_counts_are_exact_and_never_zero():
    assert ModelConfig(window=(80, 80, 80), prune_ratio=0.9).token_counts == [1000, 100, 10, 1]
    assert ModelConfig(prune_ratio=0.99).token_counts == [64, 1, 1, 1]


@given(st.floats(0.01, 0.99), st.booleans(), st.integers(0, 99))
def test_every_patch_leaves_the_encoder_exactly_once(ratio, share_scorer, seed):
    config = ModelConfig((16, 24, 32), 12, 3, prune_ratio=ratio, share_scorer=share_scorer)
    noise = draw_noise(config, np.random.default_rng(seed))["gumbel"][None]
    groups = Network(config, 1, 2).encoder(torch.randn(1, 1, 16, 24, 32), gumbel=noise)
    assert torch.cat([group.patches[0] for group in groups]).sort().values.tolist() == [*range(24)]
    assert groups[-1].patches.shape[1] == config.token_counts[-1]


@pytest.mark.parametrize("ratio", [0, 0.5, 0.99])
def test_a_training_pass_needs_no_values_from_the_device(ratio):
    config = ModelConfig(prune_ratio=ratio, drop_path=0.1, decoder="patch8_pooled")
    noise = draw_noise(config, np.random.default_rng(0))
    with torch.device("meta"):
        network = Network(config, 1, 3)
        noise = {name: value[None].to("meta") for name, value in noise.items()}
        logits = network(torch.empty(1, 1, 32, 32, 32), **noise)
        segmentation_losses(logits, torch.empty_like(logits), Config())["loss"].backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("ratio", [0, 0.75])
def test_the_light_decoder_convolves_nothing_at_full_resolution(ratio):
    network, sides = (
        Network(ModelConfig((16, 24, 32), decoder="patch4", prune_ratio=ratio), 2, 3),
        [],
    )
    for module in network.decoder.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.register_forward_hook(lambda _, __, maps: sides.append(maps.shape[-1]))
    logits = network(torch.randn(1, 2, 16, 24, 32))
    assert (logits.shape, max(sides)) == ((1, 3, 16, 24, 32), 16)
    logits.sum().backward()
    assert all(parameter.grad is not None for parameter in network.decoder.parameters())


def test_stochastic_depth_rises_over_the_blocks_and_keeps_the_mean():
    config, rng = ModelConfig(drop_path=0.3), np.random.default_rng(0)
    scales = torch.stack([draw_noise(config, rng)["branch_scales"] for _ in range(2000)])
    assert (scales == 0).float().mean((0, 2)) == pytest.approx([0, 0.1, 0.2, 0.3], abs=0.02)
    assert scales.mean((0, 2)) == pytest.approx([1] * 4, abs=0.03)


def test_learning_rates_fall_towards_the_input_and_embeddings_do_not_decay():
    network = Network(ModelConfig(), 1, 3)
    settings = {
        parameter: (group["rate_scale"], group["weight_decay"])
        for group in parameter_groups(network, Config())
        for parameter in group["params"]
    }
    assert {
        "encoder.pos_embed": (0.75**5, 0),
        "encoder.patch_embed.weight": (0.75**5, 0.05),
        "encoder.blocks.0.attn.qkv.bias": (0.75**4, 0),
        "encoder.blocks.3.mlp.0.weight": (0.75, 0.05),
        "encoder.scorers.0.in_mlp.1.weight": (1, 0.05),
        "completion.blocks.0.mlp.0.weight": (1, 0.05),
    }.items() <= {name: settings[value] for name, value in network.named_parameters()}.items()
