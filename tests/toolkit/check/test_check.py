"""`steadyloop check` on real processes, with a loop whose faults are known."""

import contextlib
import io
import shlex
from pathlib import Path

import pytest
import torch

from benchmarks.faults.__main__ import arguments
from recipes.cli import build_parser, main
from tests.harness import ROOT, in_processes, run_script
from toolkit.check.promises import EVALUATION, PLAIN, PROCESSES, REPEAT, RESUME, RESUME_ON_TWO

FAULTY = Path(__file__).with_name("faulty.py")
PROMISES = (REPEAT, RESUME, PROCESSES, EVALUATION, RESUME_ON_TWO, PLAIN)


def check_each(commands):
    answers = []
    for command in commands:
        status, output = 0, io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                main(["check", *shlex.split(command)])
            except SystemExit as ending:
                status = ending.code
        answers.append((status, output.getvalue()))
    return answers


def checked(*commands):
    """Each command's status and output. They share a process, and so its imports."""
    return in_processes(1, check_each, commands).succeeded().values[0]


def outcomes(output):
    return {line[13:]: line[:13].strip() for line in output.splitlines() if line[13:] in PROMISES}


def contents(folder):
    """Every file but the font cache, which matplotlib writes to the home folder at its import."""
    paths = (path for path in Path(folder).rglob("*") if "matplotlib" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.slow
def test_a_sound_script_passes_a_broken_one_fails_and_the_users_run_is_untouched():
    run_script("examples/regression.py", "--path", "mine", "--steps", 1, "--width", 4).succeeded()
    before = contents(".")
    Path("bare.py").write_text(
        "from accelerate import Accelerator\nAccelerator()\nopen('written', 'w')"
    )
    Path("crashes.py").write_text("{}['absent']")
    refusals = {
        "missing.py": "missing.py is not a file",
        f"--steps 2 {FAULTY}": "at least 4 steps",
        f"{FAULTY} --falts x": "unknown setting falts; did you mean faults?",
        f"{FAULTY} -d 2": "check chooses the processes itself",
        f"{FAULTY} -m test": "leave out --mode and --resume",
        f"{FAULTY} --batch_size 3": "cannot be shared evenly by 2 processes",
        "bare.py": "bare.py never stepped a torch optimiser",
        "crashes.py": "KeyError: 'absent'",
    }
    sound, broken, *refused = checked(
        f"{ROOT}/examples/regression.py --path mine --mirror store --restarts 2",
        f"{FAULTY} --faults unseeded",
        *refusals,
    )
    assert (sound[0], outcomes(sound[1])) == (0, dict.fromkeys(PROMISES, "holds")), sound[1]
    assert (broken[0], outcomes(broken[1])[REPEAT]) == (1, "BROKEN")
    assert "step 1: the samples' `x` differs" in broken[1]
    assert "the data or its transform uses an unseeded generator" in broken[1]
    for (status, output), message in zip(refused, refusals.values(), strict=True):
        assert status == 2 and message in output, output
    for script in ("bare.py", "crashes.py"):
        Path(script).unlink()
    assert contents(".") == before


def planted(script, fault):
    return shlex.join(arguments(script, fault))


def test_a_script_without_a_run_reads_the_users_data_and_leaves_their_files_alone(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("out").mkdir()
    torch.save({"step": 23}, "out/last.pt")
    torch.save(torch.randn(64, 4), "points.pt")
    Path("train.log").write_text("mine")
    save = "import torch; torch.save(1, 'out/last.pt'); print(1 / 0)"
    Path("makes_no_folder.py").write_text(save)
    Path("clears.py").write_text(f"import shutil; shutil.rmtree('{Path.cwd()}/out')")
    before, script = contents("."), planted("with_torch", "none")
    sound, twice, saved, *refused = checked(
        f"{script} --data points.pt",
        planted("with_torch", "step_twice"),
        "makes_no_folder.py",
        "clears.py",
        f"{script} --out {Path.cwd()}",
    )
    expected = dict.fromkeys(PROMISES, "not checked") | {REPEAT: "holds", RESUME: "holds"}
    assert (sound[0], outcomes(sound[1])) == (0, expected), sound[1]
    assert "24 updates compared, with kills after the saves at 4, 12, 16" in sound[1]
    assert twice[0] == 1 and "update 5: the gradient `Sequential.0.weight`" in twice[1]
    assert "a step is done twice" in twice[1]
    assert saved[0] == 2 and "ZeroDivisionError" in saved[1]
    for status, output in refused:
        assert status == 2 and f"it would change {Path.cwd()}/" in output, output
    assert contents(".") == before


@pytest.mark.parametrize(
    "words",
    [
        "--resume_with --go a.py -x 1",
        "a.py -x 1 --resume_with --go",
        "a.py --resume_with=--go -x 1",
    ],
)
def test_the_flags_for_a_resume_may_stand_anywhere(words):
    parsed = build_parser().parse_args(["check", *words.split()])
    assert (parsed.script, parsed.flags, parsed.resume_with) == ("a.py", ["-x", "1"], ["--go"])


# For each script, words that the report of a fault must have. `benchmarks.faults` plants more.
CAUSES = {
    "with_torch": {
        "optimizer": "the optimiser's state",
        "numpy": "a random generator is not restored: NumPy's",
        "ema": "update 8: the saved tensor `ema.0.weight`",
    },
    "with_accelerate": {
        "scheduler": "update 6: the learning rate",
        "no_skip": "the data's order:",
        "never_loads": "started again from the beginning",
        "unseeded": "update 1: the starting weight",
    },
    "with_lightning": {"generator": "a random generator is not restored: torch's"},
    "with_trainer": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("script", CAUSES)
def test_a_script_without_a_run_passes_if_sound_and_else_is_told_the_cause(script):
    sound, *broken = checked(*(planted(script, fault) for fault in ("none", *CAUSES[script])))
    assert (sound[0], outcomes(sound[1])[RESUME]) == (0, "holds"), sound[1]
    for (status, output), words in zip(broken, CAUSES[script].values(), strict=True):
        assert status == 1 and words in output, output


# The faults, the promises that do not simply hold, and words that the report must have.
CASES = [
    ("set_order", {REPEAT: "BROKEN"}, ["step 1: the samples' `x`", "the order of a set"]),
    ("lost_scheduler,local_score", {RESUME: "BROKEN", EVALUATION: "BROKEN"},
     ["step 4: ", "left out of `run.resume`", "step 2: the score `val.error`"]),
    ("lost_ema,unwrapped,wrong_fast_form", dict.fromkeys([RESUME, PROCESSES, PLAIN], "BROKEN"),
     ["step 6: the score", "left out of `run.resume`", "do not share this gradient"]),
    ("lost_counter,dropout,mixup,noise", {RESUME: "BROKEN", PROCESSES: "exception"},
     ["step 4: the gradient `model.0.weight`", "dropout", "noise", "collator"]),
    ("left_in_eval,dropout,rank_noise", {RESUME: "BROKEN", PROCESSES: "BROKEN"},
     ["step 4: ", "the input of `model` differs"]),
    ("never_saves,dropout,local_denominator", {RESUME: "BROKEN", PROCESSES: "BROKEN"},
     ["started again from the beginning", "step 1: the gradient", "one process's count"]),
    ("kept_generator", {RESUME: "BROKEN", PROCESSES: "BROKEN"},
     ["step 4: the samples' `x`", "keeps a generator"]),
    ("dropout,dropout_in_eval", {PROCESSES: "exception", EVALUATION: "BROKEN"},
     ["dropout's masks. Without", "the score `val.error`"]),
    ("unmasked_padding", {PROCESSES: "BROKEN"}, ["counts padding"]),
]  # fmt: skip


@pytest.mark.slow
def test_each_fault_is_named_with_its_step_and_cause_and_no_exception_hides_one():
    answers = checked(*(f"{FAULTY} --faults [{faults}]" for faults, _, _ in CASES))
    for (faults, expected, words), (status, output) in zip(CASES, answers, strict=True):
        noted = {
            promise: outcome
            for promise, outcome in outcomes(output).items()
            if outcome in ("BROKEN", "exception")
        }
        assert (status, noted) == (int("BROKEN" in expected.values()), expected), (faults, output)
        assert [word for word in words if word not in output] == [], (faults, output)
