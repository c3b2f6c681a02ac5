from pathlib import Path

import pytest

from recipes.ftr import Config, train
from toolkit import UserError, load_config
from toolkit.checkpoint import run_folder
from toolkit.cli import parse_config
from toolkit.config import preset_names


@pytest.mark.parametrize("preset", preset_names(Config))
def test_lama_on_a_preset_runs_its_lama_stage(preset):
    whole, alone = (parse_config(Config, ["-c", preset, *more]) for more in ([], ["--lama"]))
    assert alone.lama
    assert alone.steps == (whole.steps if whole.lama else whole.stages.lama.steps)
    assert parse_config(Config, ["-c", preset, "--lama", "--steps", "7"]).steps == 7


@pytest.mark.parametrize("text", ["config: small\nlama: true", "config: finetune", "lama: true"])
def test_a_file_that_asks_for_lama_reads_the_same_over_its_own_run(text):
    Path("mine.yml").write_text(text)
    first = parse_config(Config, ["-c", "mine.yml", "--path", "run"])
    run_folder.write(first, processes=1, stepped=True)
    assert parse_config(Config, ["-c", "mine.yml", "--path", "run"]) == first


def test_lama_on_a_file_runs_the_stage_of_the_preset_that_it_builds_on():
    Path("configs").mkdir()
    Path("configs/base.yml").write_text("config: zits\nbatch_size: 4")
    Path("configs/mine.yml").write_text("config: base.yml\nschedule: {warmup: 7}")
    config = parse_config(Config, ["-c", "configs/mine.yml", "--lama"])
    assert (config.steps, config.schedule.lr) == (800_000, 1e-3)
    assert (config.batch_size, config.schedule.warmup) == (4, 7)


def test_such_a_run_resumes_as_it_began():
    Path("mine.yml").write_text("config: zits")
    flags = ["-c", "mine.yml", "--lama", "--path", "run"]
    first = parse_config(Config, flags)
    run_folder.write(first, processes=1, stepped=True)
    assert first.steps == 800_000
    assert parse_config(Config, flags) == first


def test_a_file_that_builds_on_finetune_needs_init():
    Path("mine.yml").write_text("config: finetune")
    with pytest.raises(UserError, match="needs --init"):
        train(load_config(Config, "mine.yml"))
