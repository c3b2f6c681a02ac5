import os
import socket
import subprocess
import sys

import pytest

from recipes.cli import main
from tests.harness import ROOT
from toolkit.distributed.launching import free_port

TRACKER = str(ROOT / "tests/formats/0.1.0/tracker/export")


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *map(str, words)])
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_missing_extra_names_its_install_line(monkeypatch, capsys):
    monkeypatch.setattr("recipes.serve.server.find_spec", lambda _: None)
    assert "pip install '.[serve]'" in refusal(capsys, TRACKER)


def test_a_port_that_cannot_be_used_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in (taken.getsockname()[1], 70_000):
            assert f"127.0.0.1, port {port}" in refusal(capsys, TRACKER, "--port", port)


def test_a_wrong_model_or_flag_is_refused(capsys):
    assert "takes no --env" in refusal(capsys, TRACKER, "--env", "CartPole-v1")
    assert "nothing does not exist" in refusal(capsys, "nothing")


@pytest.mark.slow
def test_a_terminated_server_removes_its_files(tmp_path):
    command = [sys.executable, "-m", "recipes.cli", "serve", TRACKER, "--port", str(free_port())]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert any("open http://127.0.0.1" in line for line in server.stdout)
            assert list(tmp_path.glob("steadyloop-*/*/example.mp4"))
        finally:
            server.terminate()
            server.communicate(timeout=90)
    assert (server.returncode, list(tmp_path.glob("steadyloop-*"))) == (0, [])
