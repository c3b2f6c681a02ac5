"""The losses' edge cases, and adding a term as the docs show."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recipes.tracker import Config, train
from recipes.tracking.config import LossConfig
from recipes.tracking.losses import tracking_losses
from tests.harness import metrics
from tests.tracking.footage import TINY, write_clips
from toolkit import load_config, newest_checkpoint

ROOT = Path(__file__).parents[2]


def losses_for(box, is_present):
    outputs = {
        "logits": torch.zeros(1, 1, 8, 8, requires_grad=True),
        "distances": torch.full((1, 4, 8, 8), 2.0),
        "projections": torch.randn(3, 1, 4),
        "predictions": torch.randn(3, 1, 4),
    }
    config = LossConfig(positives="box", rival=0)
    terms = tracking_losses(outputs, torch.tensor([box]), torch.tensor([is_present]), 8, config)
    terms["loss"].backward()
    return terms, outputs["logits"].grad[0, 0]


def test_a_batch_without_a_target_has_finite_losses_and_lowers_every_score():
    terms, gradient = losses_for([20.0, 20, 20, 20], is_present=False)
    assert terms["box"] == terms["transitive"] == 0 < terms["absent"]
    assert (gradient > 0).all()


def test_a_lone_positive_cell_counts_and_cells_outside_the_box_have_no_negative_overlap():
    terms, gradient = losses_for([22.0, 22, 4, 4], is_present=True)
    assert (gradient < 0).nonzero().tolist() == [[3, 3]]
    assert 0 < terms["box"] < LossConfig.box


def insert_before(path, anchor, line):
    text = Path(path).read_text()
    assert text.count(anchor) == 1
    Path(path).write_text(text.replace(anchor, f"    {line}\n{anchor}"))


@pytest.mark.slow
def test_the_term_that_the_docs_add_is_logged_and_trained(monkeypatch):
    section = (ROOT / "docs/tracking.md").read_text().partition("## Changing the recipe")[2]
    term, weight = re.findall(r"^(terms\[.*|\w+: float.*)$", section, re.MULTILINE)
    shutil.copytree(ROOT / "recipes", "recipes")
    insert_before("recipes/tracking/losses.py", "    weighted = ", term)
    insert_before("recipes/tracking/config.py", "    positives: ", weight)
    settings = {**TINY, "data": write_clips("clips"), "steps": 2, "log_every": 1, "workers": 0}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}:{ROOT}")
    subprocess.run([sys.executable, "recipes/tracker.py", "--path=edited", *flags], check=True)
    train(load_config(Config, path="original", **settings))

    edited, original = metrics("edited")[0], metrics("original")[0]
    assert edited["train/logit_l2"] > 0
    total = original["train/loss"] + edited["train/logit_l2"]
    torch.testing.assert_close(edited["train/loss"], total, rtol=1e-4, atol=1e-5)
    key = "connect_model.cls_pred.pointwise.weight"
    runs = [newest_checkpoint(Path(run)) for run in ("edited", "original")]
    assert not torch.equal(*(load_file(run / "model.safetensors")[key] for run in runs))
