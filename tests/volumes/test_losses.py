"""The edit that docs/segmentation.md shows for adding a loss term."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from recipes import segmentation
from recipes.volumes import Config, losses
from tests.harness import ROOT, final_weights, metrics
from tests.volumes.scans import TINY, two_folders
from toolkit import load_config


@dataclass
class EditedConfig(Config):
    brier: float = 0.5


def losses_with(line):
    source = Path(losses.__file__).read_text()
    namespace = {}
    exec(source.replace("terms = {\n", f"terms = {{\n{line}\n"), namespace)
    return namespace["segmentation_losses"]


def test_an_added_term_is_logged_and_trained(monkeypatch):
    (line,) = re.findall(r'^"brier": .*', (ROOT / "docs/segmentation.md").read_text(), re.M)
    settings = {**TINY, "data": two_folders("data", 2), "steps": 2, "log_every": 1}
    segmentation.train(load_config(Config, path="before", **settings))
    monkeypatch.setattr(segmentation, "segmentation_losses", losses_with(line))
    segmentation.train(load_config(EditedConfig, path="after", **settings))

    before, after = metrics("before")[0], metrics("after")[0]
    assert after["train/brier"] > 0
    assert after["train/dice_loss"] == before["train/dice_loss"]
    assert after["train/loss"] == pytest.approx(before["train/loss"] + 0.5 * after["train/brier"])
    key = "model.decoder.out.weight"
    assert not torch.equal(final_weights("before")[key], final_weights("after")[key])


def test_a_term_cannot_take_the_name_of_the_total():
    logits = torch.randn(1, 3, 2, 2, 2)
    with pytest.raises(TypeError, match="loss"):
        losses_with('"loss": (1.0, logits.mean()),')(logits, logits > 0, Config())
