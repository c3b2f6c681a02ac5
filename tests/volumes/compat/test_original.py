"""The original project's YAML files, flags and checkpoints, and our presets of its models."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from recipes.segmentation import train
from recipes.volumes import Config, Segmenter
from recipes.volumes.compat.checkpoints import renamed
from recipes.volumes.loading import (
    build_network,
    is_original_checkpoint,
    load_pretrained,
    matching_preset,
)
from tests import references
from tests.volumes.scans import TINY, save, two_folders
from toolkit import UserError, load_config
from toolkit.cli import parse_config
from toolkit.config.loading import preset_names, to_yaml

SPARSE_YAML = """\
proj_name: AdaSeg3D
enc_arch: VisionTransformerTokenPruningV1
dec_arch: UNETR_decoder
dataset: btcv
data_path: /data/btcv
json_list: transunet.json
patch_size: 16
tp_loc: 2-5-8
tp_ratio: 0.75
share_pred: false
perturbation: gumbel
compl_embed_dim: 384
compl_depth: 3
compl_num_heads: 8
a_min: -175.0
a_max: 250.0
RandFlipd_prob: 0.3
batch_size: 6
num_samples: 4
lr: 4.3e-3
epochs: 5000
warmup_epochs: 50
layer_decay: 0.5
cache_rate: 1.0
seed:
pretrain: null
"""
TINY_BRATS = """\
{proj_name: AdaSeg3D, dataset: msd_brats, dec_arch: UNETRx8_decoder, roi_x: 32, roi_y: 32,
 roi_z: 32, encoder_embed_dim: 48, encoder_num_heads: 4, compl_embed_dim: 48, compl_num_heads: 4,
 feature_size: 4}
"""


@pytest.fixture
def checkpoint():
    content = {"epoch": 9, "arch": "vit_base", "metric": np.float64(0.8)}
    content["state_dict"] = references.weights("segmentation/tiny_brats")
    torch.save(content, "best_model.pth.tar")
    Path("tiny.yaml").write_text(TINY_BRATS)
    return Path("best_model.pth.tar")


def test_the_originals_yaml_loads(capsys):
    Path("sparse.yaml").write_text(SPARSE_YAML)
    config = load_config(Config, "sparse.yaml")
    model = config.model
    assert (model.decoder, model.prune_after, model.prune_ratio) == ("patch16", (2, 5, 8), 0.75)
    assert (model.completion_width, model.share_scorer, model.width) == (384, False, 768)
    assert (config.batch_size, config.steps, config.schedule.warmup) == (24, 15_000, 150)
    assert config.schedule.lr == pytest.approx(4.3e-3 * 6 / 256)
    assert config.preprocessing.input_range == (-175, 250)
    assert (config.data, config.layer_decay) == ("/data/btcv/transunet.json", 0.5)
    assert (config.augmentation.flip, len(config.labels)) == (0.3, 13)
    assert "no use here: cache_rate\n" in capsys.readouterr().err

    flags = "-c sparse.yaml --data_path=here --batch_size=2 --num_samples=4 --epochs=10"
    config = parse_config(Config, flags.split())
    assert (config.data, config.batch_size, config.steps) == ("here/transunet.json", 8, 90)


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("btcv", "--dataset=btcv --batch_size=2 --num_samples=4 --epochs=5000 --warmup_epochs=50"),
        (
            "brats",
            "--dataset=msd_brats --batch_size=1 --num_samples=3 --epochs=533 --warmup_epochs=13",
        ),
    ],
)
def test_the_presets_have_the_budget_of_the_originals_commands(preset, flags):
    expected, translated = (
        load_config(Config, preset),
        parse_config(Config, ["--lr=1.72e-2", *flags.split()]),
    )
    assert (expected.steps, expected.batch_size) == (translated.steps, translated.batch_size)
    assert dataclasses.asdict(expected.schedule) == pytest.approx(
        dataclasses.asdict(translated.schedule)
    )


def test_lr_is_scaled_by_the_batch_as_the_help_says_and_the_launch_prints_it(capsys):
    with pytest.raises(SystemExit):
        parse_config(Config, ["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--lr X is the original project's base learning rate, and is scaled by the batch" in text
    assert text.count("--lr") == 1

    settings = {"data": two_folders("data", 2), "steps": 1, "validate_every": 0}
    train(load_config(Config, lr=0.64, batch_size=2, **TINY | settings))
    assert "peak learning rate: 0.005\n" in "".join(capsys.readouterr())


def test_the_originals_flags_change_one_thing_each():
    model = parse_config(Config, ["-c", "btcv", "--roi_z=64", "--enc_arch=ViTBackbone"]).model
    assert model == dataclasses.replace(
        load_config(Config, "btcv_dense").model, window=(96, 96, 64)
    )


@pytest.mark.parametrize("name", [name for name in preset_names(Config) if "dense" not in name])
def test_a_dense_twin_differs_only_in_pruning(name):
    twin = load_config(Config, f"{name}_dense")
    expected = load_config(Config, name, **{"model.prune_ratio": 0})
    assert dataclasses.replace(twin, config=name) == expected != load_config(Config, name)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dec_arch": "UNETRx4_decoderv2"}, "dec_arch must be one of UNETRx8_decoder,"),
        ({"patch_size": 16}, "patch_size must be 8"),
        ({"lr": "fast", "batch_size": 2}, "lr must be a number, not 'fast'"),
        ({"lr": 0.1}, "depend on its batch_size"),
        ({"model.prune_ratio": 1}, "model.prune_ratio must be at least 0 and below 1"),
        ({"model.prune_after": [2, 5]}, "rising block numbers from 0 to 3"),
        ({"model": {"decoder": "patch8_pooled", "window": [24, 32, 32]}}, "multiples of 16"),
        ({"model.completion_width": 32}, "completion_width must be a multiple of 6"),
        ({"model.window": [32, 40, 32], "augmentation.quarter_turn": 0.2}, "first two sides"),
    ],
)
def test_impossible_settings_are_refused_at_once(values, message):
    with pytest.raises(UserError, match=message):
        load_config(Config, **values)


def test_a_checkpoint_segments_with_its_yaml(checkpoint):
    assert is_original_checkpoint(checkpoint)
    segmenter, saved = (
        Segmenter.load(checkpoint, "tiny.yaml"),
        references.tensors("segmentation/tiny_brats"),
    )
    logits = segmenter.network(saved["input/image"].float())[..., 1::3, 1::3, 1::3]
    torch.testing.assert_close(logits, saved["output/logits"], atol=2e-4, rtol=0)
    assert segmenter.config.regions["non_enhancing"] == (2,)
    scan = save("scan.nii", np.random.default_rng(0).random((20, 40, 9, 4)))
    assert segmenter(scan).shape == (20, 40, 9)
    segmenter.export("model")
    assert np.array_equal(Segmenter.load("model")(scan).dataobj, segmenter(scan).dataobj)


def test_a_checkpoint_with_unknown_or_wrong_settings_is_refused(checkpoint):
    with pytest.raises(UserError, match="give the YAML file"):
        Segmenter.load(checkpoint)
    with pytest.raises(UserError, match=r"best_model.pth.tar does not fit"):
        Segmenter.load(checkpoint, "demo")


@pytest.mark.parametrize(
    ("name", "preset"), [("btcv_sparse", "btcv"), ("btcv_dense", "btcv_dense")]
)
def test_the_papers_models_are_known_by_their_shapes(name, preset):
    manifest = json.loads((references.FOLDER / f"segmentation/{name}.json").read_text())
    weights = {
        renamed(key): torch.empty(shape, device="meta") for key, (shape, *_) in manifest.items()
    }
    assert matching_preset(weights, Path("best.pth.tar")).config == preset


def test_pretrain_fills_the_encoder_except_embeddings_of_another_size(checkpoint):
    config = load_config(Config, "tiny.yaml", pretrain=str(checkpoint), roi_z=16)
    network = build_network(config)
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    load_pretrained(network, config)
    changed = {
        key for key, tensor in network.state_dict().items() if not torch.equal(tensor, before[key])
    }
    assert changed == {key for key in before if key.startswith("encoder.")} - {"encoder.pos_embed"}


@pytest.mark.parametrize(("preset", "epochs"), [("btcv", None), ("btcv", 3), ("hippocampus", 3)])
def test_the_shared_epochs_are_not_taken_for_the_originals(preset, epochs):
    config = load_config(Config, preset, epochs=epochs)
    Path("saved.yml").write_text(to_yaml(config))
    again = load_config(Config, "saved.yml")
    assert (again.epochs, again.steps) == (epochs, load_config(Config, preset).steps)
