"""Models by name: the published files, and other projects' Hub repositories."""

from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from torch import nn

from tests.downloads import serving
from toolkit import UserError
from toolkit.checkpoint import find_model
from toolkit.checkpoint.models import load_initial_weights
from toolkit.checkpoint.published import PUBLISHED, PublishedFile


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_name_is_downloaded_once_and_again_if_its_copy_is_damaged(name):
    with serving(name, b"weights") as server:
        path = find_model(name)
        assert find_model(name.upper().replace("-", "_")) == path
        assert (path.read_bytes(), server.downloads) == (b"weights", 1)
        path.write_bytes(b"weight")
        assert (find_model(name).read_bytes(), server.downloads) == (b"weights", 2)


def test_a_git_checksum_is_the_blob_id_that_git_gives():
    Path("file").write_bytes(b"hello\n")
    assert PublishedFile("", "git:ce013625030ba8dba906f756967f9e9ca394464a").matches(Path("file"))


def test_a_wrong_download_is_refused_and_not_kept():
    with serving("fear-xs", b"weights") as server:
        server.content = b"a proxy's page"
        with pytest.raises(UserError, match="wrong checksum"):
            find_model("fear-xs")
    assert not list(Path.home().rglob("*.mlmodel"))


def test_without_a_connection_one_message_says_what_to_get(monkeypatch):
    advice = r"could not be downloaded \(.+\)\. Get http.*\.mlmodel and give that file's path"
    with serving("fear-xs", b"weights") as server:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=advice):
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            find_model("fear-xs")
        assert not server.downloads
        server.shutdown()
        server.server_close()
        with pytest.raises(UserError, match=advice):
            find_model("fear-xs")


def test_a_local_path_wins_and_a_misspelt_name_is_corrected():
    Path("fear-xs").touch()
    assert find_model("fear-xs") == Path("fear-xs")
    with pytest.raises(UserError, match="did you mean fear-xs"):
        find_model("fearxs")


def test_of_a_foreign_repository_only_the_named_networks_are_fetched(monkeypatch):
    source, network = nn.Linear(2, 2), nn.Linear(2, 2)

    def snapshot_download(name, allow_patterns=("*",)):
        Path("hub").mkdir(exist_ok=True)
        for file in ("model.safetensors", "other.safetensors"):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                safetensors.torch.save_file(source.state_dict(), f"hub/{file}")
        return "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(UserError, match="not a Steadyloop model"):
        find_model("someone/theirs")
    assert not list(Path("hub").iterdir())
    load_initial_weights("someone/theirs", {"model": network})
    assert torch.equal(network.weight, source.weight)
    assert [path.name for path in Path("hub").iterdir()] == ["model.safetensors"]
