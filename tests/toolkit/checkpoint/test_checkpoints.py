import json
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.harness import Trap
from toolkit import UserError, newest_checkpoint
from toolkit.checkpoint.discovery import checkpoint_name
from toolkit.checkpoint.storage import atomic_checkpoint
from toolkit.checkpoint.weights import load_weights, read_weights_file, weights_of


def save(run, step):
    folder = Path(run, "checkpoints", checkpoint_name(step))
    with atomic_checkpoint(folder, {"step": step}) as partial:
        (partial / "weights").write_text("0123")
    return folder


def test_the_newest_is_chosen_by_number_under_a_run_or_an_experiment():
    steps = {"jobs/a": (99_999_999, 100_000_000, 5), "jobs/b": (70,)}
    saved = {step: save(run, step) for run in steps for step in steps[run]}
    Path("jobs/a/checkpoints/.DS_Store").touch()
    Path("jobs/a/checkpoints/step-notes").mkdir()
    assert newest_checkpoint("jobs/b") == saved[70]
    assert newest_checkpoint("jobs/a") == newest_checkpoint("jobs") == saved[100_000_000]
    assert newest_checkpoint("nowhere") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "weights").write_text("01"),
        lambda folder: (folder / "weights").write_text("0124"),
        lambda folder: (folder / "weights").unlink(),
        lambda folder: (folder / "manifest.json").write_text('{"format_ver'),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
)
def test_damage_is_noticed_and_the_one_before_is_used(damage, capsys):
    earlier = save("run", 1)
    damage(save("run", 2))
    assert newest_checkpoint("run") == earlier
    assert "step-00000002 is damaged" in capsys.readouterr().err


def test_a_newer_format_is_refused_rather_than_skipped():
    manifest = save("run", 1) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        newest_checkpoint("run")


def test_a_failed_write_leaves_nothing():
    with pytest.raises(RuntimeError), atomic_checkpoint(Path("run/step-1"), {}) as partial:
        (partial / "half").touch()
        raise RuntimeError
    assert not list(Path("run").iterdir())


def test_keys_are_clean_and_load_into_a_compiled_network():
    plain, compiled = nn.Linear(2, 2), torch.compile(nn.Linear(2, 2), backend="eager")
    assert list(weights_of(compiled)) == ["weight", "bias"]
    load_weights(compiled, weights_of(plain), "plain")
    assert torch.equal(compiled.weight, plain.weight)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_foreign_pickle_gives_its_tensors_and_runs_nothing(zipped):
    content = {"weight": nn.Parameter(torch.ones(2)), "trap": Trap(), "module": nn.ReLU()}
    torch.save(content, "file.pth", _use_new_zipfile_serialization=zipped)
    assert read_weights_file("file.pth")["weight"].tolist() == [1, 1]
    assert not Path("sprung").exists()


def test_a_file_that_is_no_checkpoint_is_named():
    Path("page.pth").write_text("<html>Download quota exceeded</html>")
    with pytest.raises(UserError, match=r"page\.pth cannot be read as weights"):
        read_weights_file("page.pth")
