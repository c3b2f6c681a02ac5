import re
import shutil
from pathlib import Path
from textwrap import dedent
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.loading import load_model
from recipes.inpainting.model import generator_inputs
from tests.inpainting import published
from tests.inpainting.tiny import box_hole, picture
from toolkit import newest_checkpoint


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

    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: {"someone/zits": "model"}[name]
    )
    assert Inpainter("someone/zits")(picture(0), box_hole()) == expected

    with pytest.raises(SystemExit, match="2"):
        main(["export", "model", "-o", "model"])
    assert "model already exists" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["zits", "big-lama"])
def test_onnx_agrees_with_pytorch_at_any_size(zits_run, kind):
    source = str(zits_run) if kind == "zits" else published.big_lama("big-lama")
    main(["export", source, "-o", "model.onnx"])
    session = onnxruntime.InferenceSession("model.onnx")
    model, _ = load_model(source)
    for size in ((32, 32), (72, 104), (128, 56)):
        maps = {"image": picture(1, *size), "mask": box_hole(*size)}
        if kind == "zits":
            maps["structure"] = picture(2, *size)[..., :2]
        batch = generator_inputs(
            model.config, "cpu", **{key: one[None] for key, one in maps.items()}
        )
        expected = torch.lerp(batch["image"], model.generator(batch), batch["mask"])
        (filled,) = session.run(
            None, {key.replace("structure", "sketch"): maps.numpy() for key, maps in batch.items()}
        )
        np.testing.assert_allclose(filled, expected, atol=1e-4)


def test_the_example_for_onnxruntime_fills_as_the_inpainter_does(zits_run, capsys):
    Image.fromarray(picture(0, 56, 80)).save("photo.png")
    Image.fromarray(box_hole(56, 80)).save("mask.png")
    main(["export", str(zits_run), "-o", "model.onnx"])
    example = dedent("\n".join(re.findall("^  .*", capsys.readouterr().out, re.M)))
    exec(example.replace("MODEL", str(zits_run)), names := {"onnxruntime": onnxruntime})
    expected = Inpainter(zits_run)("photo.png", "mask.png")
    np.testing.assert_allclose(255 * names["filled"][0].transpose(1, 2, 0), expected, atol=0.6)


def test_overwrite_replaces_only_a_whole_earlier_export(zits_run, monkeypatch, capsys):
    lama = str(zits_run / "stages/lama")

    def refusal(*arguments):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        with pytest.raises(SystemExit, match="2"):
            main(["export", *arguments])
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
        return capsys.readouterr().err

    main(["export", str(zits_run), "-o", "model"])
    assert "add --overwrite" in refusal(lama, "-o", "model")
    assert "holds the model itself" in refusal("model", "-o", "model", "--overwrite")
    shutil.copytree(newest_checkpoint(lama), "checkpoint")
    assert "not just an earlier export" in refusal(lama, "-o", "checkpoint", "--overwrite")
    Path("model/notes.txt").write_text("mine")
    assert "not just an earlier export" in refusal(lama, "-o", "model", "--overwrite")
    Path("model/notes.txt").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save", Mock(side_effect=OSError(28, "No space")))
        assert "No space" in refusal(lama, "-o", "model", "--overwrite")

    main(["export", lama, "-o", "model", "--overwrite"])
    assert [path.stem for path in Path("model").glob("*.safetensors")] == ["generator"]
    assert not list(Path().glob(".partial*"))
