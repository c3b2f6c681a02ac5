"""The original program's config keys."""

from pathlib import Path

from recipes.tracking.config import Config, Source
from toolkit import load_config
from toolkit.cli import parse_config

ORIGINAL = """
config: s_tiny
model: {model_size: M, pretrained: false, towernum: 3, max_layer: 4, adjust_channels: 128}
tracker: {instance_size: 320, score_size: 20, search_context: 2.5, lr: 0.5, N: 60, windowing: flat}
sizes: {search_image_shift: 32, search_image_scale: 0.2, context_range: 2}
loss: {coeffs: {TARGET_CLASSIFICATION_KEY: 2, TARGET_REGRESSION_LABEL_KEY: 3}}
train:
  datasets:
    - {root: unused, sampling: {data_path: got.csv, num_samples: 300, negative_ratio: 0.2}}
    - {sampling: {data_path: coco.csv, num_samples: 100}}
val: {datasets: [{name: vot, root_dir: vot2018}]}
batch_size: {train: 16}
num_workers: 3
max_epochs: 2
optimizer: {name: adam}
precision: 32
"""


def test_the_originals_keys_are_accepted(capsys):
    Path("original.yml").write_text(ORIGINAL)
    config = load_config(Config, "original.yml")
    model, tracker, pairs = config.model, config.tracker, config.pairs
    assert (model.backbone, model.score_layers, model.width) == ("s_small", 3, 128)
    assert (model.search_size, model.search_context, model.pretrained) == (320, 2.5, False)
    assert (tracker.size_rate, tracker.update_every, tracker.window_influence) == (0.5, 60, 0)
    assert (pairs.context, pairs.shift, pairs.scale, pairs.negatives) == (5, 0.1, 0.2, 0.2)
    assert (config.loss.score, config.loss.box) == (2, 3)
    assert config.extra_data == [Source("got.csv", 300), Source("coco.csv", 100)]
    assert config.extra_val_data == ["vot2018"]
    assert (config.batch_size, config.workers, config.steps) == (16, 3, 50)
    assert "no effect: tracker.score_size, optimizer.name, precision" in capsys.readouterr().err


def test_they_are_flags_too():
    config = parse_config(Config, ["--tracker.N", "7", "--extra_data", "[{path: a, weight: 2}]"])
    assert (config.tracker.update_every, config.extra_data) == (7, [Source("a", 2)])


def test_lr_sets_the_learning_rate():
    assert parse_config(Config, ["--lr", "0.5"]).schedule.lr == 0.5
