from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import RunConfig, Schedule, UserError, load_config
from toolkit.cli import parse_config
from toolkit.config.loading import from_stored, to_yaml
from toolkit.config.settings import read_yaml


@dataclass
class Config(RunConfig):
    recipe = "example"
    label: str = ""
    tags: list[str] = field(default_factory=list)
    schedule: Schedule = field(default_factory=lambda: Schedule(warmup=7))
    phases: dict[str, Schedule] = field(default_factory=dict)


def parse(text):
    return parse_config(Config, text.split())


def test_flags_beat_the_file_which_beats_its_parent_and_the_defaults():
    Path("parent.yml").write_text("steps: 1\nseed: 1\nkeep: 1\nphases: {a: {warmup: 2}}")
    Path("child.yml").write_text("config: parent.yml\nsteps: 2\nseed: 2\nschedule: {lr: 1e-4}")
    config = parse("-c child.yml --steps 3 --deterministic --phases.a.lr 0.5 --tags [x,y]")
    assert (config.steps, config.seed, config.keep, config.deterministic) == (3, 2, 1, True)
    assert config.schedule == Schedule(lr=1e-4, warmup=7)
    assert config.phases == {"a": Schedule(lr=0.5, warmup=2)}
    assert config.tags == ["x", "y"]
    replaced = parse_config(Config, ["-c", "child.yml", "--phases", "{b: {lr: 1}}", "--tags", "z"])
    assert (replaced.phases, replaced.tags) == ({"b": Schedule(lr=1)}, ["z"])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# Title\r\n\r\nbatch_size: 100\r\nlabel: no\r\nprecision: bf16\r\n",
        "Batch-Size: '100'\nLABEL: 'no'\nprecision: BF16",
        "---\n{batch size: 1e2, label: no, precision: bf16}",
    ],
)
def test_a_file_as_people_save_it(text):
    Path("file.yml").write_bytes(text.encode())
    config = load_config(Config, "file.yml")
    assert (config.batch_size, config.label, config.precision) == (100, "no", "bf16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz: 1", "unknown setting stepz; did you mean steps?"),
        ("steps: 1.5", "steps must be a whole number, not '1.5'"),
        ("steps:", "steps must be a whole number"),
        ("schedule: 3", "schedule is a group of settings"),
        ("schedule: {lr: .nan}", "schedule.lr must be a number"),
        ("mode: fit", "mode must be one of train, test"),
        ("steps: 1\nsteps: 2", "the key steps is given twice"),
        ("steps: [1", "is not valid YAML"),
        ("- steps", "must hold `key: value` lines"),
        ("config: file.yml", "builds on itself"),
        ("steps: !!python/object/apply:os.mkdir [sprung]", "steps must be a whole number"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(text, message):
    Path("file.yml").write_text(text)
    with pytest.raises(UserError, match=r"file\.yml") as error:
        load_config(Config, "file.yml")
    assert message in str(error.value)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 4", "unknown setting batch"),
        ("--schedule.warmup -1", "schedule.warmup must be at least 0"),
        ("-c nope", "neither a file nor a preset"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags)


def test_only_the_same_experiment_finds_the_same_run():
    commands = ["", "-s 3", "--data a/train", "--data b/train", "--init w.pth", "-n mine"]
    assert len({parse(command).folder for command in commands}) == len(commands)
    assert parse("--steps 5 --workers 2").folder == Path("runs/example/demo")


words = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12)


@given(words, st.lists(words, max_size=2), st.floats(0, 1e9), st.integers(0, 10**12))
def test_a_saved_config_reads_back_equal(label, tags, rate, steps):
    config = Config(label=label, tags=tags, steps=steps, phases={"one": Schedule(rate)})
    Path("config.yml").write_text(to_yaml(config), encoding="utf-8")
    assert from_stored(Config, read_yaml(Path("config.yml")), Path()) == config


def test_help_explains_each_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse("--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert "Steps over which the learning rate rises to its peak. (default: 7)" in shown
    assert "Where training stops" in shown
