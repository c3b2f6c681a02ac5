"""big-lama by name, zipped and as TorchScript, on stand-ins of the same form."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from recipes import ftr
from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.compat import checkpoints
from recipes.inpainting.loading import open_network
from tests.downloads import serving
from tests.harness import Trap, final_weights
from tests.inpainting import published
from tests.inpainting.tiny import box_hole, photo_folder, picture
from toolkit import UserError, load_config


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with `big-lama.zip`, and `big-lama/` as it unpacks."""
    folder = tmp_path_factory.mktemp("release")
    published.big_lama(folder / "big-lama")
    with zipfile.ZipFile(folder / "big-lama.zip", "w") as archive:
        archive.writestr("big-lama/config.yaml", "run_title: big-lama")
        archive.writestr("__MACOSX/big-lama/models/._best.ckpt", "")
        archive.write(folder / "big-lama/models/best.ckpt", "big-lama/models/best.ckpt")
    return folder


@pytest.fixture
def hub(release):
    with serving("big-lama", (release / "big-lama.zip").read_bytes()) as server:
        yield server


def test_the_name_is_fetched_once_and_paints_as_the_unpacked_file_does(hub, release):
    expected = Inpainter(release / "big-lama")(picture(0), box_hole())
    assert np.array_equal(Inpainter("big-lama")(picture(0), box_hole()), expected)
    main(["export", "big-lama", "-o", "exported"])
    assert np.array_equal(Inpainter("exported")(picture(0), box_hole()), expected)
    assert hub.downloads == 1
    assert not Path("sprung").exists()


def test_a_run_starts_from_the_name(hub):
    sizes = {"steps": 0, "size": 32, "crop": 0, "val_size": 32, "losses.perceptual": 0}
    data = photo_folder("photos", 2)
    ftr.train(load_config(ftr.Config, "finetune", init="big-lama", path="run", data=data, **sizes))
    first = published.lama_weights(1)["model.1.ffc.convl2l.weight"]
    assert torch.equal(final_weights("run")["generator.conv1.weight"], first)


def test_a_local_path_of_that_name_wins(hub, release):
    Path("big-lama").symlink_to(release / "big-lama")
    assert open_network("big-lama", "generator").source == Path("big-lama/models/best.ckpt")
    assert not hub.downloads


def torchscript(path, prefix):
    """A real archive of big-lama's tensors, whose program is then made unusable."""
    root = nn.Module()
    for key, tensor in published.lama_weights(1).items():
        module, (*parents, name) = root, (prefix + key).split(".")
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.register_buffer(name, tensor)
    torch.jit.save(torch.jit.trace_module(root, {}), "traced.pt")
    with zipfile.ZipFile("traced.pt") as traced, zipfile.ZipFile(path, "w") as archive:
        for name in traced.namelist():
            is_program = "/code/" in name or name.endswith("constants.pkl")
            archive.writestr(name, pickle.dumps(Trap()) if is_program else traced.read(name))
    return path


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("prefix", ["generator.", "model.", "model.generator."])
def test_torchscript_gives_its_tensors_and_is_not_run(release, prefix):
    found = open_network(torchscript("big-lama.pt", prefix), "generator").weights
    expected = open_network(release / "big-lama", "generator").weights
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"notes.txt": ""}, "a.zip holds no checkpoint of LaMa"),
        ({"x/best.ckpt": "cut"}, "x/best.ckpt in a.zip cannot be read"),
        ({"x/constants.pkl": "", "x/data.pkl": "cut"}, "a.zip cannot be read"),
        ({"x/constants.pkl": "", "x/data.pkl": pickle.dumps(Trap())}, "a.zip holds no network"),
        ({"best.ckpt": bytes(2000)}, "a.zip unpacks to over the limit"),
    ],
)
def test_a_wrong_archive_is_named(monkeypatch, members, message):
    monkeypatch.setattr(checkpoints, "MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(UserError, match=message):
        Inpainter("a.zip")
    assert not Path("sprung").exists()
