import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch

from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.inpainter import open_model
from recipes.inpainting.model import painter_inputs
from tests.inpainting import published
from tests.inpainting.tiny import box_hole, picture


def test_a_model_folder_stands_alone_on_disk_or_on_the_hub(zits_run, monkeypatch, capsys):
    shutil.copytree(zits_run, "run")
    expected = Inpainter("run")(picture(0), box_hole())
    main(["export", "run", "-o", "model"])
    shutil.rmtree("run")
    names = {path.name for path in Path("model").iterdir()}
    assert {"README.md", "config.yml", "generator.safetensors", "transformer.safetensors"} < names
    assert not {"state.pt", "discriminator.safetensors"} & names
    assert str(zits_run.parent) not in Path("model/config.yml").read_text()
    assert Inpainter("model")(picture(0), box_hole()) == expected

    monkeypatch.setattr(huggingface_hub, "snapshot_download", {"someone/zits": "model"}.get)
    assert Inpainter("someone/zits")(picture(0), box_hole()) == expected

    with pytest.raises(SystemExit, match="2"):
        main(["export", "model", "-o", "model"])
    assert "model already exists" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["zits", "big-lama"])
def test_onnx_agrees_with_pytorch_at_any_size(zits_run, kind):
    source = str(zits_run) if kind == "zits" else published.big_lama("big-lama")
    main(["export", source, "-o", "model.onnx"])
    session = onnxruntime.InferenceSession("model.onnx")
    model, _ = open_model(source, {})
    for size in ((32, 32), (72, 104), (128, 56)):
        maps = {"image": picture(1, *size), "mask": box_hole(*size)}
        if kind == "zits":
            maps["sketch"] = picture(2, *size)[..., :2]
        batch = painter_inputs(model.config, "cpu", **{key: one[None] for key, one in maps.items()})
        expected = torch.lerp(batch["image"], model.painter(batch), batch["mask"])
        (filled,) = session.run(None, {key: one.numpy() for key, one in batch.items()})
        np.testing.assert_allclose(filled, expected, atol=1e-4)
