"""A run that loses its machine goes on from its mirror."""

import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.harness import assert_same_weights, metrics
from tests.toolkit.loops import Config, command, train
from toolkit import Crash, UserError, earlier_stages, launch, load_config, stage_config
from toolkit.checkpoint import mirror


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_TRIES", 0.01)


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, monkeypatch):
    if request.param == "file":
        yield f"file://{Path('store').absolute()}"
        return
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "hunter2", "ENDPOINT_URL": endpoint}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.filesystem("s3").mkdir("bucket")
    yield "s3://bucket/run"
    server.stop()


def test_the_same_command_goes_on_from_the_last_whole_upload(url, capsys):
    command("--path calm --lr 0.1")
    command(f"--path run --lr 0.1 --keep 2 --mirror {url}")
    store, root = fsspec.url_to_fs(url)
    names = [
        {Path(name).name for name in one}
        for one in (store.ls(f"{root}/checkpoints"), Path("run/checkpoints").iterdir())
    ]
    assert names[0] == names[1]
    store.rm_file(f"{root}/checkpoints/step-00000006/manifest.json")
    shutil.rmtree("run")

    launch(train, Config, ["--path", "run", "--mirror", url])
    assert "resuming at step 4" in capsys.readouterr().out
    assert_same_weights("run", "calm")
    assert metrics("run") == metrics("calm")
    store.invalidate_cache()
    assert store.exists(f"{root}/checkpoints/step-00000006/manifest.json")
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"hunter2" not in stored


def test_a_deleted_folder_is_a_crash_that_the_mirror_mends():
    def deleting(run, _):
        if run.clock.step == 5:
            run.wait_for_save()
            shutil.rmtree("run")

    command("--path calm")
    command("--path run --steps 4 --schedule_steps 6 --mirror store")
    with pytest.raises(Crash, match="was deleted"):
        command("--path run --steps 6 --mirror store", fault=deleting)
    command("--path run --steps 6 --mirror store")
    assert metrics("run") == metrics("calm")


def test_stages_are_restored_with_their_run(capsys):
    config = load_config(Config, path="run", mirror="store")
    stages = [stage_config(config, "first", Config)]
    for _ in range(2):
        shutil.rmtree("run", ignore_errors=True)
        assert [train(stage).clock.step for stage in earlier_stages(config, stages)] == [6]
    assert "resuming at step 6 from run/stages/first" in capsys.readouterr().out


def test_a_failing_store_is_reported_and_tried_again(monkeypatch, capsys):
    failures, real = [OSError("the store is down")] * 2, LocalFileSystem._open

    def failing(store, path, mode="rb", **options):
        if failures and "step-" in path and "w" in mode:
            raise failures.pop()
        return real(store, path, mode, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", failing)
    command("--path run --mirror store")
    assert "the store is down); trying again" in capsys.readouterr().err
    assert_same_weights("store", "run")


def test_another_runs_mirror_and_a_folder_of_other_files_are_refused():
    command("--path one --mirror store")
    command("--path two")
    Path("album").mkdir()
    Path("album/photo.jpg").touch()
    for flags in ("--path two --mirror store", "--path new --mirror album"):
        with pytest.raises(UserError, match="is not a mirror of"):
            command(flags)
    assert_same_weights("store", "one")


@pytest.mark.parametrize("url", ["sftp://me:p@ss@host/run", "--mirror=az://host/run?sig=pass"])
def test_a_credential_is_never_shown(url):
    assert mirror.without_credentials(url).endswith("://host/run")
