"""What a long run must not leave on a GPU, or bring to one. All of it shows on a CPU too."""

import gc
import weakref

import pytest
import torch
from torch import nn

from recipes import ftr
from recipes.inpainting import metrics
from recipes.inpainting.data.splits import Data
from recipes.inpainting.structure.lines import DetectedLines
from tests import tiny_recipes
from tests.inpainting import tiny
from tests.recorded_graphs import imitate_graphs
from toolkit import Run
from toolkit.performance.graphs import Graphed


@pytest.mark.parametrize("name", ["tracker", "segmentation"])
def test_all_validations_share_one_graph(name, monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    made, make = [], Graphed.__init__
    monkeypatch.setattr(Graphed, "__init__", lambda *args: made.append(make(*args)))
    tiny_recipes.train(name, tiny_recipes.settings_of(name) | {"steps": 2, "validate_every": 1})
    assert len(made) == 2  # With that of the training step.
    assert "CUDA graph" not in capsys.readouterr().err


def test_a_finished_stages_networks_are_freed_before_the_next_trains(monkeypatch):
    networks, alive, resume = [], [], Run.resume

    def count_earlier_networks(run, **objects):
        alive.append(sum(network() is not None for network in networks))
        networks.extend(
            weakref.ref(item) for item in objects.values() if isinstance(item, nn.Module)
        )
        return resume(run, **objects)

    monkeypatch.setattr(Run, "resume", count_earlier_networks)
    stages = {name: {"steps": 1} for name in ("lama", "tsr", "ssu")}
    config = tiny.tiny_config(
        data=tiny.photo_folder("photos", 4), steps=1, stages=stages, precision="bf16"
    )
    gc.disable()  # So that only the recipe's own collections count.
    try:
        ftr.train(config)
    finally:
        gc.enable()
    assert alive == [0] * 4


def test_a_loaders_line_detector_is_on_the_cpu_even_when_the_cache_is_warm(monkeypatch):
    class Detector(nn.Module):
        device = "cuda"

        def cpu(self):
            self.device = "cpu"
            return self

    monkeypatch.setattr(DetectedLines, "warm", lambda *_: None)
    data, detector = Data(tiny.tiny_config(data=tiny.photo_folder("photos", 4))), Detector()
    lines = data.training_lines(detector, torch.device("cuda"))
    assert (lines._detector.device, detector.device) == ("cpu", "cuda")


def test_float64_distances_stay_off_a_macs_gpu(monkeypatch):
    monkeypatch.setattr(metrics, "_build_metric", lambda _: nn.Linear(1, 1).double())
    scores = metrics.LearnedScores(["fid"], torch.device("mps"))
    assert scores._distances["fid"].weight.is_cpu
