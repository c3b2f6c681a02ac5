"""What `steadyloop compare` says of seeds and of paired samples."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from examples.regression import Config, train
from recipes.cli import main
from tests.harness import metrics, results
from toolkit import Evaluation, Run, launch, load_config
from toolkit.logs.intervals import mean_and_margin, paired_differences, paired_interval

SHORT = ["--steps", "3", "--log_every", "1", "--threads", "1"]


def compare(capsys, *words):
    capsys.readouterr()
    main(["compare", *words])
    return capsys.readouterr().out


def test_seeds_give_a_mean_an_interval_and_a_band(capsys):
    for seed, width in [(0, 4), (1, 4), (2, 4), (0, 8)]:
        flags = [*SHORT, f"--seed={seed}", f"--width={width}", f"--path=runs/{width}-{seed}"]
        launch(train, Config, flags)
    launch(train, Config, [*SHORT, "--width=4", "--path=runs/the-same-again"])
    output = compare(capsys, "runs")
    errors = [results(f"runs/4-{seed}")[0]["error"] for seed in range(3)]
    low, high = stats.ttest_1samp(errors, 0).confidence_interval()
    expected = f"{np.mean(errors):.4g} ± {(high - low) / 2:.2g}"
    assert re.findall(r"(width=.*\)) +(.*)", output) == [("width=4 (3 seeds)", expected)]
    assert "validation error" in output
    assert "test" not in output
    pixels = np.array(Image.open("runs/compare.png").convert("RGB"), int)
    assert (np.abs(pixels - (210, 228, 240)).max(2) <= 1).mean() > 0.02


def scored(path, values, fingerprint="same"):
    with Run(load_config(Config, path=path, steps=0), data={"val_data": fingerprint}) as run:
        run.resume()
        for _ in run.checkpoints_to_test():
            run.record_test(Evaluation.gather(dict(enumerate({"score": one} for one in values))))


def test_two_runs_on_the_same_samples_get_a_paired_interval(capsys):
    rng = np.random.default_rng(0)
    values, gains = rng.normal(0, 100, 40), rng.normal(1, 0.5, 40)
    scored("a", values)
    scored("b", values + gains)
    scored("c", values, "other")
    output = compare(capsys, "a", "b")
    shown = re.search(r"validation score +(\+\S+) +(\S+) to (\S+)", output).groups()
    expected = (gains.mean(), *stats.ttest_1samp(gains, 0).confidence_interval())
    assert list(map(float, shown)) == pytest.approx(expected, abs=0.02)
    assert "b minus a" in output
    assert "leaves out the seed's share" in output
    assert "scored on different samples" in compare(capsys, "a", "c")


def test_a_weighted_score_is_resampled_with_its_weights_and_a_pooled_one_is_left_out():
    def result(losses):
        records = [{"loss": one, "tokens": 1000 if i % 2 else 1} for i, one in enumerate(losses)]
        evaluation = Evaluation.gather(dict(enumerate(records)), weight="tokens")
        return {**evaluation.means, "pooled": 0.5, "tasks": evaluation.tasks}

    differences = paired_differences(result([5, 5] * 20), result([50, 4] * 20))
    assert differences == {"loss": pytest.approx([-0.954] * 3, abs=0.05)}


def test_the_intervals_cover_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    mean, margin = mean_and_margin(rng.normal(7, 2, (3, 10_000)))
    assert (np.abs(mean - 7) < margin).mean() == pytest.approx(0.95, abs=0.01)
    covered = []
    for _ in range(400):
        before, weights = rng.normal(0, 5, 20), np.ones(20)
        after = before + rng.normal(0.3, 1, 20)
        low, high = paired_interval(np.array([before, weights]), np.array([after, weights]))
        covered.append(low < 0.3 < high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)


def test_a_run_without_validation_shows_its_loss_and_only_the_default_plot_is_redrawn(capsys):
    with Run(replace(Config(), path="run", steps=2, log_every=1)) as run:
        clock = run.resume()
        while not run.finished:
            clock.tick()
            run.log({"loss": 1 / 3 / clock.step})
            run.save_if_due()
    assert metrics("run")[-1]["train/loss"] == pytest.approx(1 / 6)
    assert re.search(r"last train/loss\n.*\n.* 0\.1667", compare(capsys, "run"))
    assert "curves: runs/compare.png" in compare(capsys, "run")
    Path("mine.png").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "run", "-o", "mine.png"])
    assert "mine.png exists; add --overwrite" in capsys.readouterr().err
    compare(capsys, "run", "-o", "mine.png", "--overwrite")
    assert Image.open("mine.png").format == "PNG"
