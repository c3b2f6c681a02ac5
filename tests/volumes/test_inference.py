"""Resampling, the sliding window, the way back to a scan's grid, and the scores."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference

from recipes.volumes import Config
from recipes.volumes.config import Inference
from recipes.volumes.data.preprocessing import Grid, Volume, cut, sample_axis
from recipes.volumes.data.targets import Targets
from recipes.volumes.evaluation import score_case
from recipes.volumes.sliding_window import logit_slabs, planes_on_scan
from tests import references
from toolkit import load_config

CPU = torch.device("cpu")


def triples(values):
    return st.tuples(values, values, values)


def volume_of(image, background=0.0, start=(0, 0, 0)):
    return Volume(image, torch.full([len(image)], background), torch.tensor(start))


def classes_on_scan(slabs, volume, grid):
    targets = Targets(Config())
    planes = planes_on_scan(slabs, targets.background_logits(CPU), volume, grid)
    return torch.stack([targets.decode(plane) for plane in planes])


def random_volume(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.reference
def test_resampling_matches_the_original():
    saved = references.tensors("segmentation/pipeline")
    volume = saved["input/resample_volume"].float()
    volume = volume.view(1, *volume.shape[-3:])
    resampled = Grid(volume.shape[1:], (1.5 / 0.8, 1.5 / 0.9, 2 / 3)).resample(volume)
    torch.testing.assert_close(resampled[0], saved["output/resampled"].squeeze(), atol=2e-5, rtol=0)


@pytest.mark.reference
def test_the_sliding_window_matches_the_original():
    saved = references.tensors("segmentation/pipeline")

    def predict(windows):
        return (windows + windows.mean((1, 2, 3, 4), keepdim=True)) * saved["input/window_gain"]

    volume = volume_of(saved["input/window_volume"].float().view(1, 21, 13, 6))
    slabs = logit_slabs(predict, volume, (8, 8, 8), Inference(blend="uniform"), CPU)
    torch.testing.assert_close(torch.cat(list(slabs), 1), saved["output/window_logits"].squeeze())


@pytest.mark.reference
def test_scores_match_the_original_and_count_what_it_skipped():
    saved = {
        key: value.squeeze() for key, value in references.tensors("segmentation/pipeline").items()
    }
    truth, predicted = saved["input/label"].numpy(), saved["input/prediction"].numpy()
    record = score_case(predicted, truth, (1, 1, 1), {str(n): [n] for n in range(1, 7)}, [1, 2])
    dices, distances = saved["output/dice"].tolist(), saved["output/hd95"].tolist()
    assert [record[f"dice/{n}"] for n in (1, 2, 3, 4)] == pytest.approx(dices[:4])
    assert [record[f"hd95/{n}"] for n in (1, 2, 3)] == pytest.approx(distances[:3])
    assert record["dice"] == pytest.approx(np.nanmean(dices))
    assert record["key_dice"] == pytest.approx(np.mean(dices[:2]))
    assert record["hd95/4"] == pytest.approx(math.hypot(*truth.shape))
    assert (record["missed_structures"], record["invented_structures"]) == (["4"], ["5"])
    assert (record["missed"], record["invented"]) == (1, 1)
    assert record["dice/5"] is record["dice/6"] is None


def test_distances_are_in_millimetres():
    truth = np.zeros((8, 8, 12), int)
    truth[:, :, 4] = 1
    assert score_case(np.roll(truth, 3, 2), truth, (1, 1, 2.5), {"plate": [1]})["hd95"] == 7.5


@given(triples(st.integers(1, 14)), st.sampled_from([0, 0.25, 0.5]), st.integers(1, 5))
def test_slabs_are_one_window_thick_and_add_up_to_the_whole_answer(shape, overlap, batch_size):
    def predict(windows):
        return torch.cat([windows.cumsum(2), windows.flip(3)], 1)

    image, window = random_volume(1, *shape), (4, 6, 5)
    settings = Inference(overlap, "gaussian", batch_size=batch_size)
    slabs = list(logit_slabs(predict, volume_of(image, -1.0), window, settings, CPU))
    whole = sliding_window_inference(image[None], window, 1, predict, overlap, "gaussian", cval=-1)
    torch.testing.assert_close(torch.cat(slabs, 1), whole[0])
    assert max(slab.shape[1] for slab in slabs) <= window[0]


def test_mirroring_averages_each_flip_turned_back():
    image, ramp = random_volume(1, 4, 4, 4), torch.arange(4.0).view(4, 1, 1)
    settings = Inference(mirror_axes=(0, 2))
    (slab,) = logit_slabs(lambda x: x + ramp, volume_of(image), (4, 4, 4), settings, CPU)
    torch.testing.assert_close(slab, image + 1.5)


@given(triples(st.integers(1, 12)), triples(st.floats(0.3, 3)), st.integers(1, 5))
def test_the_slabs_thickness_does_not_change_the_labels(shape, steps, thickness):
    grid = Grid(shape, steps)
    logits = expected = random_volume(3, *grid.shape)
    for axis in range(3):
        expected = sample_axis(expected, axis + 1, grid.scan_positions(axis))
    slabs = iter(logits.split(thickness, 1))
    classes = classes_on_scan(slabs, volume_of(logits), grid)
    assert torch.equal(classes.long(), expected.argmax(0))


def test_cropped_borders_come_back_as_background():
    logits = torch.tensor([0.0, 1, 0]).view(3, 1, 1, 1).expand(3, 2, 3, 4)
    volume, grid = volume_of(logits, start=(1, 2, 0)), Grid((5, 6, 7), (1, 1, 2))
    classes = classes_on_scan(iter([logits]), volume, grid)
    expected = torch.zeros(5, 6, 7, dtype=torch.uint8)
    expected[1:3, 2:5] = 1
    assert torch.equal(classes, expected)


@given(triples(st.integers(-9, 9)), triples(st.integers(1, 9)))
def test_a_box_reads_the_fill_outside_the_volume(start, size):
    volume = random_volume(1, 3, 4, 5)
    box = (
        slice(20 + first, 20 + first + length) for first, length in zip(start, size, strict=True)
    )
    expected = F.pad(volume, [20] * 6, value=7)[:, *box]
    assert torch.equal(cut(volume, start, size, torch.tensor([7.0])), expected)


@pytest.mark.parametrize("preset", ["btcv", "brats"])
def test_targets_decode_to_the_classes_that_made_them(preset):
    targets = Targets(load_config(Config, preset))
    classes = torch.arange(len(targets.values), dtype=torch.uint8).view(-1, 1, 1)
    assert torch.equal(
        targets.decode(targets.encode(classes[None, None])[0].float() - 0.5), classes
    )


def test_enhancing_tumour_is_label_three():
    encoded = Targets(load_config(Config, "brats")).encode(torch.arange(4)[None, None])[0]
    assert encoded.int().tolist() == [[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]]
