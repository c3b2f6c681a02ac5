"""FEAR-XS by name and as a file, on a stand-in of the same form with random weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from recipes.cli import main
from recipes.tracker import Config, train
from recipes.tracking import Tracker
from recipes.tracking.loading import initialise, load_network
from recipes.tracking.networks.backbones import FBNet
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from tests.downloads import serving
from tests.harness import final_weights, results
from tests.tracking.footage import moving_square, write_clips, write_video
from toolkit import UserError, load_config
from toolkit.checkpoint import find_model


def convolutions():
    """The weights and bias of each of the 67, in the file's order."""
    torch.manual_seed(0)

    def separable(inputs, outputs, bias=True):
        depthwise = nn.Conv2d(inputs, inputs, 3, groups=inputs, bias=bias)
        return [depthwise, nn.Conv2d(inputs, outputs, 1)]

    layers = [layer for layer in FBNet().modules() if isinstance(layer, nn.Conv2d)]
    layers.append(nn.Conv2d(112, 256, 1))
    for shape in [(256, 256, False)] * 2 + [(320, 256)] * 2:
        layers += separable(*shape)
    for outputs in (256, 256, 4, 256, 256, 1):
        layers += separable(256, outputs)
    return [[(1.5 * x.data).half().float() for x in layer.parameters()] for layer in layers]


def field(number, content):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(content)) + content


def core_ml(layers):
    content = b""
    for tensors in layers:
        values = [field(2, x.half().numpy().tobytes()) for x in tensors]
        content += field(1, field(1, b"conv") + field(100, b"".join(map(field, (90, 91), values))))
        content += field(1, field(1, b"relu") + field(130, b""))
    return b"\x08\x04" + field(500, content)


LAYERS = convolutions()
FILE = core_ml(LAYERS)


@pytest.fixture(autouse=True)
def server():
    with serving("fear-xs", FILE) as server:
        yield server


@torch.no_grad()
def test_the_network_computes_what_the_files_layers_do():
    network, config = load_network(find_model("fear-xs"))
    crops = random_crops(config.model, 1)
    template, search = network.embed(crops["template"], crops["search"])
    remaining = iter(LAYERS[47:])

    def separable(x):
        x = F.conv2d(x, *next(remaining), padding=1, groups=x.shape[1])
        return F.conv2d(x, *next(remaining))

    encoded = [separable(search).relu() for _ in range(2)]
    maps = [(template.flatten(2).mT @ x.flatten(2)).view(1, 64, 16, 16) for x in encoded]
    scores, boxes = [separable(torch.cat(x, 1)).relu() for x in zip(encoded, maps, strict=True)]
    distances, logits = (separable(separable(separable(x).relu()).relu()) for x in (boxes, scores))
    outputs = network.train()(crops["template"], crops["template"], crops["search"])
    torch.testing.assert_close(outputs["logits"], logits)
    torch.testing.assert_close(outputs["distances"], distances.exp())
    assert torch.equal(network.encoder[0].xif0_0.conv.weight, LAYERS[0][0])
    assert torch.equal(network.neck.downsample[1].bias, LAYERS[46][1])


def test_the_name_tracks_as_its_export_does(server):
    frames, boxes = moving_square(3)
    write_video("clip.mp4", frames)
    main(["export", "fear-xs", "-o", "model"])
    for model, out in (("fear-xs", "named"), ("model", "exported")):
        main(["track", model, "clip.mp4", "--box", ",".join(map(str, boxes[0])), "-o", out])
    assert Path("named/mot.txt").read_text() == Path("exported/mot.txt").read_text()
    assert len(set(Path("named/boxes.txt").read_text().split())) == 3
    assert "Borsuk" in Path("model/README.md").read_text()
    assert server.downloads == 1


def test_init_brings_its_settings_and_flags_win():
    Path("FEAR.MLMODEL").write_bytes(FILE)
    config = load_config(Config, init="FEAR.MLMODEL", tracker={"redetect": False}, lr=0.5)
    preset = load_config(Config, "fear_xs", tracker={"redetect": False})
    assert (config.model, config.tracker, config.schedule.lr) == (preset.model, preset.tracker, 0.5)


@pytest.mark.slow
def test_it_is_tested_and_fine_tuned_from_its_name():
    data = write_clips("clips", "ab", count=3)
    train(load_config(Config, init="fear-xs", mode="test", val_data=data, path="test"))
    assert results("test")[0]["num_tasks_evaled"] == 2
    train(load_config(Config, init="fear-xs", data=data, steps=1, batch_size=2, path="run"))
    change = final_weights("run")["model.connect_model.cls_pred.pointwise.weight"] - LAYERS[-1][0]
    assert 0 < change.abs().max() < 1e-3
    assert load_config(Config, init="run").model.architecture == "fear"


@torch.no_grad()
def test_s_tiny_starts_from_its_backbone_with_real_statistics():
    config = load_config(Config, "s_tiny", init="fear-xs", model={"projector_width": 0})
    network, (fear, _) = SiamABC(config.model), load_network(find_model("fear-xs"))
    initialise(network, config)
    crop = random_crops(config.model, 1)["template"]
    torch.testing.assert_close(network.eval().embed(crop), fear.embed(crop), atol=1e-4, rtol=1e-3)
    assert not np.allclose(network.encoder[0].xif0_0.bn.running_var, 1, atol=0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [(FILE[:9999], "damaged"), (b"", "damaged"), (b"<html>", "damaged"), (None, "not FEAR-XS")],
    ids=["cut short", "empty", "a web page", "another network"],
)
def test_another_file_is_refused(content, message):
    Path("x.mlmodel").write_bytes(core_ml(LAYERS[1:]) if content is None else content)
    with pytest.raises(UserError, match=message):
        Tracker.load("x.mlmodel")


def test_adaptation_is_refused():
    with pytest.raises(UserError, match="no batch-norm statistics"):
        Tracker.load("fear-xs", adaptation=0.1)
