"""What a launch starts from, and stages in a row."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from toolkit import Run, RunConfig, UserError, earlier_stages, launch, load_config, stage_config
from toolkit.checkpoint import run_folder
from toolkit.cli import parse_config
from toolkit.config import settings


@dataclass
class Config(RunConfig):
    steps: int = 2
    batch_size: int = 2
    width: int = 3


@dataclass
class InEpochs(Config):
    epochs: float = 3
    graphs: bool = False


def train(config):
    with Run(config) as run:
        clock = run.resume(model=nn.Linear(1, config.width))
        for _ in run.batches(range(8)):
            clock.tick()
            run.log({"loss": 1.0})
            run.save_if_due()
    return run


def command(flags, kind=Config):
    return train(parse_config(kind, flags.split()))


def test_a_command_that_does_not_name_the_folder_has_its_own_settings():
    command("--width 4")
    with pytest.raises(UserError, match=r"width: 4 -> 3.*--path runs/run/demo.*another --path"):
        command("")
    assert command("--width 4 --steps 3").clock.step == 3
    assert command("--path runs/run/demo").config.width == command("-n demo").config.width == 4
    assert parse_config(Config, ["-m", "test"]).width == 4


@pytest.mark.parametrize("place", ["", "--path run"])
def test_a_config_file_is_never_filled_in_from_the_run(place):
    for folder, text in (("a", "width: 4"), ("b", "steps: 2")):
        Path(folder).mkdir()
        Path(folder, "exp.yml").write_text(text)
    command(f"-c a/exp.yml {place}")
    with pytest.raises(UserError, match="width: 4 -> 3"):
        command(f"-c b/exp.yml {place}")


def test_the_saved_config_is_read_once(monkeypatch):
    command("--path run")
    parsed, parse = [], settings.parse_mapping
    monkeypatch.setattr(
        settings, "parse_mapping", lambda text, path: parsed.append(path) or parse(text, path)
    )
    command("--path run --steps 3")
    assert parsed == [Path("run/checkpoints/step-00000002/config.yml"), Path("run/config.yml")]


def test_only_a_local_folder_is_taken():
    with pytest.raises(UserError, match="must be a local folder"):
        command("--path s3://bucket/run")
    assert not Path("s3:").exists()


@pytest.mark.parametrize(("flags", "steps"), [("", 12), ("--epochs 1", 4), ("--steps 5", 5)])
def test_a_subclass_sets_the_default_of_a_shared_setting(flags, steps):
    run = command(flags, InEpochs)
    assert (run.clock.step, run.schedule_steps, run.performance.graphs) == (steps, steps, False)
    assert command(flags, InEpochs).clock.step == steps
    assert command(f"--path {run.folder}", InEpochs).clock.step == steps


def draws(path, steps, looks):
    drawn = []
    with Run(load_config(Config, path=path, steps=steps)) as run:
        clock = run.resume(model=nn.Linear(1, 1))
        while not run.finished:
            for _ in range(2):
                drawn.append(torch.rand(()).item())
                assert not any(run.finished for _ in range(looks))
            clock.tick()
            run.save_if_due()
    return drawn


def test_looking_at_finished_within_a_step_changes_no_random_number():
    expected = draws("calm", 4, looks=0)
    assert len(set(expected)) == 8
    assert draws("curious", 2, looks=2) + draws("curious", 4, looks=2) == expected


def test_stages_train_in_a_row_inside_a_locked_and_recorded_run():
    config = load_config(Config, path="run", epochs=2, width=5)
    stages = [
        stage_config(config, name, Config, steps=steps) for name, steps in (("a", 1), ("b", 3))
    ]
    taken = []
    for stage in earlier_stages(config, stages):
        assert run_folder.is_in_use(config.folder)
        assert parse_config(Config, ["--path", "run"]).width == (5 if taken else 3)
        assert run_folder.recipe_of(config.folder) == "run"
        taken.append((stage.folder, stage.width, train(stage).clock.step))
    assert taken == [(Path("run/stages/a"), 5, 1), (Path("run/stages/b"), 5, 3)]
    assert command("--path run").clock.step == 8
    assert list(earlier_stages(config, stages)) == []


def test_a_mistake_in_any_stage_is_refused_before_the_first_trains():
    config = load_config(Config, path="run")
    stages = [stage_config(config, "a", Config), stage_config(config, "b", Config, accumulate=3)]
    with pytest.raises(UserError, match="in the stage b, batch_size 2 cannot be shared"):
        next(earlier_stages(config, stages))
    assert not Path("run").exists()


def test_init_is_refused_unless_the_loop_uses_it():
    torch.save(nn.Linear(1, 3).state_dict(), "unused.pt")
    config = load_config(Config, init="unused.pt")
    with pytest.raises(UserError, match=r"--init unused.pt would have no effect.*load_init"):
        train(config)
    assert torch.load(config.init)
    assert train(config).clock.step == 2


def test_a_sweep_has_the_commands_settings_too(capsys):
    launch(train, Config, ["--sweep", "seed=1,2", "--width", "4"])
    with pytest.raises(SystemExit):
        launch(train, Config, ["--sweep", "seed=1,2"])
    assert "width: 4 -> 3" in capsys.readouterr().err
