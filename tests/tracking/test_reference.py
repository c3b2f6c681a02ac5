"""The networks and the pure functions, against the original program's outputs."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from recipes.tracking import boxes, crops, decoding, metrics
from recipes.tracking.config import Config, TrackerConfig
from recipes.tracking.losses import encode, tracking_losses
from recipes.tracking.networks.heads import adapted_norm, adapted_statistics
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from recipes.tracking.performance import optimize_for_inference
from tests import references
from toolkit import load_config
from toolkit.checkpoint.weights import with_prefix
from toolkit.performance.options import Performance

pytestmark = pytest.mark.reference
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False)


def group(name):
    tensors = references.tensors("tracker/functions")
    return with_prefix(tensors, f"input/{name}/"), with_prefix(tensors, f"output/{name}/")


def arrays(name):
    return [{key: tensor.numpy() for key, tensor in side.items()} for side in group(name)]


@pytest.mark.parametrize("preset", ["s_tiny", "s_small"])
@torch.no_grad()
def test_the_published_networks(preset):
    config = load_config(Config, preset).model
    network = SiamABC(config).eval()
    network.load_state_dict(references.weights(f"tracker/{preset}"))
    wanted = references.tensors(f"tracker/{preset}")
    inputs = [wanted[f"input/{name}"].permute(0, 2, 3, 1) for name in crop_sides(config)]

    adapted = network(*inputs, adaptation=0.1)
    assert_close(adapted["logits"], wanted["output/cls_tta"])
    assert_close(adapted["distances"], wanted["output/box_tta"])
    taps = references.tap(network, "encoder", "attention_neck", "connect_model.cls_dw")
    outputs = network(*inputs)
    assert_close(outputs["logits"], wanted["output/cls"])
    assert_close(outputs["distances"], wanted["output/box"])
    assert_close(outputs["projections"][:, 0], wanted["output/z"])
    assert_close(outputs["predictions"][:, 0], wanted["output/p"])
    assert_close(taps["attention_neck"][:, ::8], wanted["tap/mixed_search"])
    assert_close(taps["connect_model.cls_dw"][:, ::8], wanted["tap/cls_dw"])
    latest, first = network.embed(inputs[1], inputs[0])
    kept = 8 if preset == "s_small" else 1
    assert_close(taps["encoder"][:, ::kept], wanted["tap/backbone_template"])
    assert_close(network.mix((first, latest))[0][:, ::8], wanted["tap/mixed_template"])

    optimized = optimize_for_inference(network, Performance(torch.device("cpu")))
    (template,), (earlier,) = (
        optimized.mix(optimized.embed(*inputs[:2])),
        optimized.embed(inputs[3]),
    )
    logits, distances, _ = optimized.track(template, earlier, inputs[2], 0.1)
    assert_close(logits, wanted["output/cls_tta"])
    assert_close(distances, wanted["output/box_tta"])


def test_box_targets():
    inputs, wanted = group("encode")
    targets = encode(inputs["boxes"].float(), torch.ones(6, dtype=torch.bool), 16, 16)
    assert_close(targets.distances, wanted["distances"])
    assert torch.equal(targets.inside, wanted["labels"][:, 0].bool())
    assert torch.equal(targets.regressed, wanted["weights"].bool())


@pytest.mark.parametrize("case", ["loss_present", "loss_mixed"])
def test_losses(case):
    inputs, (presence, wanted) = group("loss")[0], group(case)
    names = {"logits": "cls", "distances": "box", "projections": "z", "predictions": "p"}
    outputs = {name: inputs[original] for name, original in names.items()}
    config = load_config(Config, "s_tiny", loss={"signed_overlap": True}).loss
    truth = group("encode")[0]["boxes"].float()
    terms = tracking_losses(outputs, truth, presence["presence"].bool(), 16, config)
    renamed = {"loss": "total", "score": "cls"}
    assert_close({renamed.get(name, name): term for name, term in terms.items()}, wanted)


def test_decoding():
    inputs, wanted = arrays("decode")
    for index, (row, column) in enumerate(wanted["cells"]):
        scores, candidates = inputs["cls"][index, 0], decoding.cell_boxes(inputs["box"][index], 16)
        box, score = decoding.choose_box(scores, candidates, None, TrackerConfig(smooth=False))
        assert_close(box, wanted["boxes"][index])
        assert score == scores[row, column]


@pytest.mark.parametrize("kind", ["plain", "smooth"])
def test_a_tracker_step(kind):
    maps, (inputs, wanted) = group("decode")[0], arrays("step")
    config = TrackerConfig(smooth=kind == "smooth", size_rate=0.765, smoothing="corner")
    for index, previous in enumerate(inputs["previous"]):
        scores = maps["cls"][index, 0].sigmoid().numpy()
        candidates = decoding.cell_boxes(maps["box"][index].numpy(), 16)
        box, score = decoding.choose_box(scores, candidates, np.full(2, 51.2), config)
        assert_close(box, wanted[f"{kind}_crop_box"][index])
        assert score == pytest.approx(wanted[f"{kind}_score"][index])
        box = boxes.to_frame(box, boxes.with_context(previous, 2), 256)
        placed = decoding.place_in_frame(box, tuple(inputs["frame_size"]), whole_pixels=True)
        assert placed.tolist() == wanted[f"{kind}_frame_box"][index].tolist()


@torch.no_grad()
def test_adaptation():
    inputs, wanted = group("tta")
    frames, norm = inputs.pop("x"), nn.BatchNorm2d(8)
    norm.load_state_dict(inputs, strict=False)
    assert_close(torch.stack([adapted_norm(norm, x, 0.1) for x in frames]), wanted["anchored"])
    # The original's unused variant is the same blend, written back after each frame.
    for x, expected in zip(frames, wanted["continuous"], strict=True):
        assert_close(adapted_norm(norm, x, 0.1), expected)
        (norm.running_mean,), (norm.running_var,) = adapted_statistics(norm, x, 0.1)
    assert_close(norm.running_mean, wanted["continuous_mean"])
    assert_close(norm.running_var, wanted["continuous_var"])


@pytest.mark.parametrize(("name", "context", "side"), [("template", 0.2, 128), ("search", 2, 256)])
def test_crops(name, context, side):
    inputs, wanted = arrays("crop")
    frame, region = inputs["frame"], np.trunc(boxes.with_context(inputs["box"], context))
    assert region.tolist() == wanted[f"{name}_context"].tolist()
    assert_close(boxes.to_crop(inputs["box"], region, side), wanted[f"{name}_box"])
    fill = crops.mean_colour(frame)
    assert np.array_equal(crops.crop_whole_pixels(frame, region, (side, side), fill), wanted[name])
    # The fractional crop differs only at the rim, where it sees the pixels beyond the region.
    difference = crops.crop(frame, region, (side, side), fill).astype(int) - wanted[name]
    assert np.abs(difference[2:-2, 2:-2]).mean() < 0.5


def test_frame_metrics():
    inputs, wanted = arrays("metric")
    pair, size = (inputs["predicted"], inputs["truth"]), tuple(inputs["frame_size"])
    assert_close(boxes.iou(*pair), wanted["iou"])
    assert_close(boxes.iou(*(boxes.slid_inside(box, size) for box in pair)), wanted["iou_bounded"])
    pixels, sizes = metrics.centre_errors(*pair)
    assert_close(pixels, wanted["centre_error"])
    assert_close(sizes, wanted["normalised_error"])
