"""What each release wrote still opens, gives the same output, and resumes to the same weights.

`releases.py` wrote the folders, and they are never rewritten.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from recipes.cli import main
from tests.formats.releases import FIXTURES, HERE, resume, sampled_weights
from toolkit import newest_checkpoint

RELEASES = ["0.1.0", "0.2.0"]
# The largest difference in a value, and the share of values that may exceed it.
OUTPUT_TOLERANCES = {
    "filled": (1, 0),
    "boxes": (0.01, 0),
    "confidences": (1e-4, 0),
    "greedy_actions": (1e-4, 0),
    "sampled_actions": (1e-4, 0),
    "labels": (0, 0.001),
}
# A network's error, as a share of how far the resume moves it: at the upper quartile of its values,
# and in norm. The norm's is loose because a bias before a batch norm has only rounding noise for a
# gradient, which differs between CPUs, and which Adam scales up to whole steps.
QUARTILE_TOLERANCE, NORM_TOLERANCE = 0.01, 0.3


@pytest.fixture(params=[f"{release}/{name}" for release in RELEASES for name in FIXTURES])
def name(request):
    """Copies a fixture into the working folder."""
    shutil.copytree(HERE / request.param, ".", dirs_exist_ok=True)
    return Path(request.param).name


def assert_recorded_output(name, model):
    with np.load("input.npz") as given, np.load("output.npz") as recorded:
        output = FIXTURES[name].use(model, **given)
        for key, expected in recorded.items():
            largest, share = OUTPUT_TOLERANCES[key]
            assert output[key].shape == expected.shape
            is_close = np.abs(output[key].astype(float) - expected) <= largest
            assert np.mean(~is_close) <= share, key


def newest_step():
    return int(newest_checkpoint("run").name.removeprefix("step-"))


def logged():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def joined(weights, keys):
    return np.concatenate([weights[key] for key in keys], dtype=float)


@pytest.mark.parametrize("model", ["run", "run/checkpoints/step-*", "export"])
def test_a_model_gives_the_recorded_output(name, model):
    (folder,) = Path().glob(model)
    assert_recorded_output(name, str(folder))


def test_a_new_export_of_the_run_gives_the_recorded_output(name):
    main(["export", "run", "-o", "again"])
    assert_recorded_output(name, "again")


def test_the_run_is_listed(name, capsys):
    main(["runs", "run"])
    assert f"{newest_step()}/{newest_step()}" in capsys.readouterr().out


def test_the_run_resumes_to_the_recorded_weights(name):
    before, history = sampled_weights("run"), logged()
    steps = newest_step() + 2 * FIXTURES[name].steps_per_update
    resume(name, steps)
    assert newest_step() == steps
    assert logged()[:-2] == history

    reached, recorded = sampled_weights("run"), load_file("resumed.safetensors")
    counters = [key for key, values in recorded.items() if values.dtype.kind != "f"]
    assert [key for key in counters if not np.array_equal(reached[key], recorded[key])] == []
    # Running statistics move much further than weights, and would hide a fault in them.
    groups = {}
    for key in sorted(recorded.keys() - counters):
        is_statistic = key.endswith(("mean", "var", "variance", "count"))
        groups.setdefault((key.partition("/")[0], is_statistic), []).append(key)
    for group, keys in groups.items():
        moved = np.abs(joined(recorded, keys) - joined(before, keys))
        error = np.abs(joined(reached, keys) - joined(recorded, keys))
        assert np.quantile(error, 0.75) <= QUARTILE_TOLERANCE * np.quantile(moved, 0.75), group
        assert np.linalg.norm(error) <= NORM_TOLERANCE * np.linalg.norm(moved), group
