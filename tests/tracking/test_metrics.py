"""Scores under each protocol, and the result zips, against the got10k toolkit where it has them."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from got10k.experiments import ExperimentGOT10k, ExperimentOTB
from got10k.utils.metrics import rect_iou

from recipes.tracking import evaluation, metrics
from recipes.tracking.data.clips import Track

SIZE = (200, 150)


def clip_result(name, predicted, truth, protocol, absent=()):
    predicted, truth = np.array(predicted, float), np.array(truth, float)
    track = Track(name, name, SIZE, truth, np.isin(np.arange(len(truth)), absent))
    scores = metrics.score(predicted, track, protocol)
    return evaluation.ClipResult(name, predicted, np.full(len(truth), 0.02), scores, [])


def noisy_sequences():
    rng = np.random.default_rng(0)
    for length, noise in ((30, 3), (70, 12), (45, 25)):
        truth = rng.uniform([-10, -10, 20, 20], [170, 120, 60, 60], (length, 4))
        predicted = truth + rng.normal(0, noise, (length, 4)) * [1, 1, 0.2, 0.2]
        predicted[0] = truth[0]
        yield predicted, truth


def test_otbs_scores_are_the_toolkits():
    toolkit = object.__new__(ExperimentOTB)  # Its constructor would download the benchmark.
    toolkit.nbins_iou, toolkit.nbins_ce = 21, 51
    curves = [toolkit._calc_curves(*toolkit._calc_metrics(*pair)) for pair in noisy_sequences()]
    clips = [clip_result("clip", *pair, "otb") for pair in noisy_sequences()]
    result = evaluation.summarise(clips, "otb")
    each = [task["success_auc"] for task in result.tasks]
    assert each == pytest.approx([success.mean() for success, _ in curves])
    assert result.means["success_auc"] == pytest.approx(np.mean(each))
    assert result.means["precision"] == pytest.approx(np.mean([curve[20] for _, curve in curves]))


def test_ao_and_sr_are_the_toolkits_pooled_over_visible_frames():
    ious = [rect_iou(*pair, bound=SIZE) for pair in noisy_sequences()]
    pooled = np.concatenate([np.delete(clip, [0, 5]) for clip in ious])
    ao, sr, fps, _ = ExperimentGOT10k._evaluate(None, pooled, np.array([0.02]))
    clips = [clip_result("clip", *pair, "got10k", absent=[5]) for pair in noisy_sequences()]
    means = evaluation.summarise(clips, "got10k", timed=True).means
    assert [means["ao"], means["sr50"], means["fps"]] == pytest.approx([ao, sr, fps])


@pytest.mark.parametrize(
    ("protocol", "success", "precision"),
    [("otb", 20 / 21, 1), ("got10k", 20 / 21, 1), ("lasot", 15 / 21, 0.75), ("trackingnet", 1, 1)],
)
def test_perfect_boxes_with_one_absent_frame(protocol, success, precision):
    truth = [[10, 10, 40, 40]] * 4
    means = evaluation.summarise([clip_result("clip", truth, truth, protocol, [2])], protocol).means
    assert [means["success_auc"], means["precision"]] == pytest.approx([success, precision])
    assert means["normalised_precision"] == pytest.approx(precision)
    assert means["mean_iou"] == pytest.approx(1)


def test_normalised_precision_is_a_mean_or_a_point():
    truth, predicted = [[10, 10, 40, 40]] * 2, [[10, 10, 40, 40], [20.2, 10, 40, 40]]
    for protocol, expected in (("otb", (1 + 25 / 51) / 2), ("lasot", 0.5)):
        means = evaluation.summarise(
            [clip_result("clip", predicted, truth, protocol)], protocol
        ).means
        assert means["normalised_precision"] == pytest.approx(expected)


def test_a_test_set_without_truth_gives_zips_in_the_servers_layouts():
    predicted = [[1, 2, 30, 40], [1.23456, 2, 30, 40]]
    clips = [clip_result("TEST/-a_0", predicted, [predicted[0], [np.nan] * 4], "otb")]
    assert evaluation.summarise(clips, "otb").means == {"num_tasks_evaled": 1}
    evaluation.write_submissions(Path("out"), clips)
    lines = b"1.000,2.000,30.000,40.000\n1.235,2.000,30.000,40.000\n"
    for server, expected in {
        "got10k": {"-a_0/-a_0_001.txt": lines, "-a_0/-a_0_time.txt": b"0.02000000\n" * 2},
        "trackingnet": {"-a_0.txt": lines},
    }.items():
        with zipfile.ZipFile(f"out/{server}.zip") as zipped:
            assert {name: zipped.read(name) for name in zipped.namelist()} == expected
