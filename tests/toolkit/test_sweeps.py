"""`--sweep` on a recipe, and `steadyloop compare`."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from examples.regression import Config, train
from recipes.cli import main
from tests.harness import Fault, assert_same_weights, results, run_script
from toolkit import RunConfig, launch
from toolkit.config.flags import folder_name

SHORT = ["--steps", "4", "--log_every", "1", "--save_every", "1", "--threads", "1"]


def table(output):
    """The cells of the table of runs, by row and column."""
    lines = re.findall(r"^run  .*?(?=\n\n)", output, re.DOTALL | re.MULTILINE)[-1].splitlines()
    spans = [dashes.span() for dashes in re.finditer("-+", lines[1])]
    headers, _, *rows = ([line[start:end].strip() for start, end in spans] for line in lines)
    return {row[0]: dict(zip(headers[1:], row[1:], strict=True)) for row in rows}


def test_a_killed_sweep_resumes_to_the_weights_of_separate_runs():
    flags = [*SHORT, "--sweep", "width=4,8"]
    run_script("examples/regression.py", *flags, fault=Fault(3))
    output = run_script("examples/regression.py", *flags).succeeded().output
    assert "resuming at step 2" in output
    for width in ("4", "8"):
        launch(train, Config, [*SHORT, "--width", width, "--path", width])
        assert_same_weights(f"runs/regression/demo-sweep/width={width}", width)
        assert (
            table(output)[f"width={width}"]["validation error"]
            == f"{results(width)[0]['error']:.4g}"
        )
    assert Path("runs/regression/demo-sweep/compare.png").is_file()


def test_a_run_that_diverges_holds_up_no_other(capsys):
    with pytest.raises(SystemExit, match="2"):
        launch(train, Config, [*SHORT, "--path", "rates", "--sweep", "lr=1e30,0.01"])
    assert "these runs of the sweep diverged: lr=1e30\n" in capsys.readouterr().err
    assert results("rates/lr=0.01")[0]["training_steps"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep width=4,wide", "width must be a whole number"),
        ("--sweep widht=4,8", "did you mean width?"),
        ("--sweep width", "needs KEY=A,B,C"),
        ("--sweep width=4,8 --width 2", "both as a flag and in --sweep"),
        ("--sweep path=a,b", "path cannot be swept"),
        ("--sweep width=4,8 --resume old", "leave out --resume"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, message, capsys):
    with pytest.raises(SystemExit):
        launch(train, Config, flags.split())
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_recipe_keeps_a_setting_named_sweep():
    @dataclass
    class Radar(RunConfig):
        sweep: int = 1

    configs = []
    launch(configs.append, Radar, ["--sweep", "3"])
    assert [config.sweep for config in configs] == [3]


@given(st.sets(st.text(min_size=1, max_size=300), min_size=2, max_size=2))
def test_each_value_gets_a_plain_folder_name_of_its_own(values):
    names = {folder_name({"data": value}) for value in values}
    assert len(names) == 2
    assert all(Path(name).name == name and len(name.encode()) < 255 for name in names)


def test_compare_shows_only_the_settings_that_differ_and_plots_the_curves(capsys):
    launch(train, Config, [*SHORT, "--path", "runs/$a_^$", "--lr", "0.1"])
    launch(train, Config, [*SHORT, "--path", "runs/b"])
    with Path("runs/b/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "train/l')
    capsys.readouterr()
    main(["compare", "runs"])
    rows = table(capsys.readouterr().out)
    assert list(rows["b"]) == [
        "schedule.lr",
        "at step",
        "state",
        "best validation",
        "validation error",
    ]
    assert [row["schedule.lr"] for row in rows.values()] == ["0.1", "0.003"]
    assert rows["b"]["validation error"] == f"{results('runs/b')[0]['error']:.4g}"
    colours = {
        colour for _, colour in Image.open("runs/compare.png").convert("RGB").getcolors(1 << 16)
    }
    assert {(31, 119, 180), (255, 127, 14)} <= colours

    Path("empty").mkdir()
    for words, message in {
        "runs empty": "no runs in empty",
        "runs -o a.txt": "must end in",
    }.items():
        with pytest.raises(SystemExit):
            main(["compare", *words.split()])
        assert message in capsys.readouterr().err
