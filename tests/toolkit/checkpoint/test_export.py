"""Exporting any run: its weights, its public settings, and a card that tells the truth."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from examples import regression
from recipes.cli import main
from tests.harness import ROOT, results
from toolkit import Run, RunConfig, launch, load_config
from toolkit.checkpoint import export_folder, find_model


@dataclass
class Source:
    folder: str = "/home/secret/by-default"
    share: float = 0.5


@dataclass
class Config(RunConfig):
    recipe = "mine"
    width: int = 4
    activation: Literal["relu", "gelu"] = "relu"
    backbone: str = "small"
    vocabulary: Path | None = None
    source: Source = field(default_factory=Source)
    more: list[Source] = field(default_factory=list)
    shares: dict[str, float] = field(default_factory=dict)


def private_config():
    texts = {"vocabulary": "secret.txt", "more": [{"folder": "secret"}], "shares": {"secret": 1}}
    public = {"width": 8, "activation": "gelu", "backbone": "large", "source.share": 0.25}
    return load_config(Config, path="secret", cache_dir="secret-cache", **texts, **public)


def assert_public(folder):
    assert [path for path in Path(folder).iterdir() if b"secret" in path.read_bytes()] == []
    config = find_model(folder).config(Config)
    assert (config.width, config.activation, config.backbone) == (8, "gelu", "large")
    assert config.source.share == 0.25


def test_no_text_setting_leaks_unless_it_is_kept():
    export_folder(Path("model"), private_config(), {"net": nn.Linear(1, 1)}, "", keep=["backbone"])
    assert_public("model")


def test_an_unfinished_run_of_ones_own_is_exported_whole_and_says_so(capsys):
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    with pytest.raises(KeyboardInterrupt), Run(private_config()) as run:
        run.resume(net=network).tick()
        run.save()
        raise KeyboardInterrupt
    capsys.readouterr()
    main(["export", "secret", "-o", "model", "--keep", "backbone"])
    output = "".join(capsys.readouterr())
    assert "the run has not finished" in output
    assert "private: cache_dir, vocabulary, source.folder, more, shares" in output
    assert "step 1. **The run had not finished.**" in Path("model/README.md").read_text()
    assert_public("model")
    torch.testing.assert_close(load_file("model/net.safetensors"), network.state_dict())

    for words, message in {
        "-o model": "model exists; add --overwrite",
        "-o secret/checkpoints --overwrite": "holds the model itself",
        "-o new --keep backbon": "--keep backbon names no setting",
        "-o new.onnx": "ONNX needs the code of the mine recipe",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            main(["export", "secret", *words.split()])
        assert message in capsys.readouterr().err


def test_the_card_has_the_scores_of_its_own_weights_and_calls_them_validation():
    settings = {"steps": 4, "save_every": 1, "keep": 0, "threads": 1, "width": 4}
    regression.train(load_config(regression.Config, path="run", **settings))
    main(["export", "run", "-o", "model"])
    main(["export", "model", "-o", "again"])
    card = Path("model/README.md").read_text()
    assert f"{results('run')[0]['error']:.4g} |" in card
    assert "11 samples of the validation set" in card
    assert "not finished" not in card
    for name in ("README.md", "config.yml"):
        assert Path("again", name).read_text() == Path("model", name).read_text()
    main(["export", "run/checkpoints/step-00000001", "-o", "model", "--overwrite"])
    assert "no recorded scores" in Path("model/README.md").read_text()
    assert json.loads(Path("model/manifest.json").read_text())["step"] == 1


def test_the_port_in_the_docs_learns_and_exports():
    diff = (ROOT / "docs/porting.md").read_text().split("```diff\n")[1].split("```")[0]
    port = {"__name__": __name__}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != "-"), port)
    launch(port["train"], port["Config"], ["--steps=300", "--threads=1", "--path=run"])
    main(["export", "run", "-o", "model"])
    assert "not finished" not in Path("model/README.md").read_text()
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    model.load_state_dict(load_file("model/model.safetensors"))
    assert (model(port["x"]) - port["x"].sin()).square().mean() < 0.05
