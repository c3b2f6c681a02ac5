import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from toolkit import Run, RunConfig, Schedule, UserError, load_config
from toolkit.cli import parse_config


@dataclass
class Config(RunConfig):
    may_change = ("schedule.lr",)
    code_keys = ("factory",)
    factory: str | None = None
    schedule: Schedule = field(default_factory=Schedule)


@pytest.mark.parametrize("flag", ["--lr", "--schedule.lr"])
def test_each_spelling_sets_the_learning_rate(flag):
    assert parse_config(Config, [flag, "0.5"]).schedule.lr == 0.5


def test_a_field_wins_over_a_shortcut_and_a_shortcut_needs_its_field():
    own = dataclasses.make_dataclass("Own", [("lr", float, 1.0)], bases=(Config,))
    config = load_config(own, lr=2)
    assert (config.lr, config.schedule) == (2, Schedule())
    with pytest.raises(UserError, match="unknown setting lr"):
        load_config(RunConfig, lr=2)


def test_may_change_lets_a_resume_alter_a_key(capsys):
    for lr in (1, 2):
        with Run(load_config(Config, lr=lr)) as run:
            run.resume()
            run.save()
    assert "changed schedule.lr: 1.0 -> 2.0" in capsys.readouterr().out


def test_code_must_be_named_by_each_launch():
    Path("file.yml").write_text("factory: mine:build")
    with Run(parse_config(Config, ["--path", "run", "--factory", "mine:build"])) as run:
        run.resume()
        run.save()
    for flags in (["--path", "run"], ["-c", "file.yml"]):
        with pytest.raises(UserError, match="add --factory mine:build"):
            parse_config(Config, flags)
        assert parse_config(Config, [*flags, "--factory", "mine:build"]).factory == "mine:build"
    with pytest.raises(UserError, match="add --factory mine:build"):
        load_config(Config, "file.yml")


@pytest.mark.parametrize("text", ["#1 photos", "a: b", "[2024]", "1e3", "*all"])
def test_text_stays_text(text):
    assert parse_config(Config, ["--data", text]).data == text


@pytest.mark.parametrize("flag", ["--data", "--steps", "-c"])
def test_only_a_switch_may_lack_its_value(flag):
    with pytest.raises(UserError, match="needs a value"):
        parse_config(Config, [flag])
