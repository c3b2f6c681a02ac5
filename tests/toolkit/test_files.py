import json
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from toolkit import Run, RunConfig, UserError, exit_on_user_error, files
from toolkit.checkpoint import export_folder

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (100, 100, 3), np.uint8))


@contextmanager
def room_for(size):
    """A limit on each file's size, which cuts a write short just as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def ignoring_errors(path):
    with suppress(OSError):
        path.write_bytes(bytes(5000))


@pytest.mark.parametrize(
    "write", [NOISE.save, ignoring_errors, lambda path: torch.save(torch.ones(5000), path)]
)
def test_a_short_write_keeps_the_earlier_file_whatever_the_writer_says(write):
    out = Path("out/result.jpg")
    files.write_text(out, "earlier")
    with pytest.raises(OSError, match=r"too large: 'out/result\.jpg'"), room_for(2000):  # noqa: SIM117
        with files.atomic(out) as partial:
            write(partial)
    assert {path.name: path.read_text() for path in out.parent.iterdir()} == {out.name: "earlier"}


def test_a_file_with_the_longest_name_is_written_exactly():
    files.write_text(path := Path("x" * 251 + ".txt"), "all")
    assert path.read_bytes() == b"all"


def test_a_full_disk_at_launch_or_export_is_one_message():
    with pytest.raises(UserError, match=r"cannot write run/run\.json: File too"), room_for(100):
        Run(RunConfig(path="run")).__enter__()
    with pytest.raises(UserError, match="cannot write out: File too large"), room_for(2000):
        export_folder(Path("out"), RunConfig(), {"model": nn.Linear(50, 50)}, "card")
    assert list(Path().iterdir()) == []


def test_a_command_names_a_dangling_link_but_hides_no_crash(capsys, monkeypatch):
    monkeypatch.setattr("sys.last_value", None, raising=False)
    Path("out").symlink_to("gone")
    with pytest.raises(SystemExit, match="2"), exit_on_user_error():
        files.write_text(Path("out/result.txt"), "")
    assert capsys.readouterr().err == "error: out is a link to gone, which does not exist\n"
    with pytest.raises(FileNotFoundError), exit_on_user_error():
        Path("missing").read_text()


def test_a_typed_path_stays_text():
    assert files.user_path("~old photos") == Path("~old photos")
    assert files.user_path("~/photos") == Path.home() / "photos"
    files.write_text(shard := Path("set [2024]/a.tar"), "")
    assert files.matching("set [2024]/*.tar") == files.matching(shard) == [shard]


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 100_000, "1" * 5000])
def test_json_past_pythons_limits_is_refused(text):
    Path("file.json").write_text(text)
    with pytest.raises(UserError, match=r"file\.json is (nested too deeply|not valid JSON)"):
        files.read_json(Path("file.json"))


@given(st.binary(max_size=8) | st.text('[]{}":,1e-\\un', max_size=12).map(str.encode))
def test_any_json_file_gives_its_value_or_a_user_error(content):
    Path("file.json").write_bytes(content)
    try:
        value = files.read_json(Path("file.json"))
    except UserError as error:
        assert "file.json" in str(error)
    else:
        assert value == json.loads(content.decode("utf-8-sig"))
