"""Every shared flag, in every recipe and example, has its effect on the run or is refused."""

import dataclasses
import importlib
from pathlib import Path

import psutil
import pytest
import torch
from accelerate import Accelerator

from tests import tiny_recipes
from tests.harness import metrics, results
from tests.inpainting.tiny import photo_folder
from tests.test_examples import SENTENCES, save_tiny_language_model
from toolkit import RunConfig, UserError, load_config, observing
from toolkit.checkpoint.discovery import checkpoints_in_run
from toolkit.data.fingerprints import content_digest
from toolkit.errors import Stopped
from toolkit.performance import options

EXAMPLES = ("regression", "image_classification", "language_model")
PROGRAMS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name != "regression"))
    for name in (*tiny_recipes.NAMES, "policy", *EXAMPLES)
]
BASE = {"threads": 1, "batch_size": 4, "log_every": 1, "validate_every": 0, "save_every": 0}


def settings_of(name):
    if name == "policy":
        return {
            "envs": 2,
            "rollout_steps": 4,
            "epochs": 1,
            "tasks": 1,
            "val_tasks": 1,
            "pictures": 0,
        }
    if name == "image_classification":
        photo_folder("classes/a", 6)
        for path in sorted(Path("classes/a").iterdir())[:3]:
            Path("classes/b").mkdir(exist_ok=True)
            path.rename(f"classes/b/{path.name}")
        return {"data": "classes", "model": "test_resnet", "pretrained": False, "size": 32}
    if name == "language_model":
        save_tiny_language_model("tiny")
        Path("text.txt").write_text("\n\n".join(SENTENCES))
        return {"model": "tiny", "data": "text.txt", "length": 8}
    if name == "ftr":
        return tiny_recipes.settings_of(name) | {"lama": True}
    return {} if name == "regression" else tiny_recipes.settings_of(name)


class Spy(observing.Observer):
    """What one launch was seen to do."""

    def __init__(self, name, settings):
        self.backward_passes, self.compiled, self.autocast, self.ticks = 0, 0, False, 0
        program = importlib.import_module(f"{'examples' if name in EXAMPLES else 'recipes'}.{name}")
        backward = Accelerator.backward

        def count_backward(*arguments):
            self.backward_passes += 1
            backward(*arguments)

        def count_compiled(function, _):
            self.compiled += 1
            return function

        def note_autocast(*_):
            self.autocast |= torch.is_autocast_enabled("cpu")

        hook = torch.nn.modules.module.register_module_forward_pre_hook(note_autocast)
        with pytest.MonkeyPatch.context() as patch, hook:
            patch.setattr(observing, "observer", self)
            patch.setattr(Accelerator, "backward", count_backward)
            patch.setattr(options, "compile_with_fallback", count_compiled)
            patch.setattr(options, "compiler_works", lambda _: True)
            program.train(load_config(program.Config, **settings))

    def resumed(self, run, state):
        self.run, self.first_step = run, run.clock.step
        self.network = next(iter(state.modules.values()))
        self.initial_weights = self.weights
        self.optimizer = state.others["optimizer"]

    def step_ended(self):
        self.ticks += 1
        self.threads, self.is_deterministic = (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )
        self.children = len(psutil.Process().children())

    @property
    def weights(self):
        return content_digest([one for one in self.network.parameters() if one.requires_grad])

    @property
    def updates(self):
        return max(int(moments["step"]) for moments in self.optimizer.state.values())

    def rows(self, prefix):
        return sum(any(key.startswith(prefix) for key in row) for row in metrics(self.run.folder))


# A value for each flag, and what it must change. Those in steps are scaled for a policy.
EFFECTS = {
    "path": ("changed", lambda spy: Path("changed").samefile(spy.run.folder)),
    "seed": (1, lambda spy: spy.initial_weights),
    "steps": (4, lambda spy: spy.ticks),
    "schedule_steps": (50, lambda spy: spy.run.schedule_steps == spy.run.clock.step),
    "lr": (0, lambda spy: spy.optimizer.param_groups[0]["lr"] == 0),
    "batch_size": (8, lambda spy: metrics(spy.run.folder)[-1]["samples"] / spy.updates),
    "accumulate": (2, lambda spy: spy.backward_passes / spy.updates),
    "workers": (1, lambda spy: spy.children),
    "threads": (2, lambda spy: spy.threads),
    "precision": ("bf16", lambda spy: spy.autocast),
    "plain": (True, lambda spy: spy.optimizer.param_groups[0]["fused"]),
    "deterministic": (True, lambda spy: spy.is_deterministic),
    "graphs": (False, lambda spy: spy.run.performance.graphs),
    "save_every": (1, lambda spy: len(checkpoints_in_run(spy.run.folder)) > 1),
    "keep": (0, lambda spy: len(checkpoints_in_run(spy.run.folder)) > 3),
    "validate_every": (4, lambda spy: spy.rows("val/")),
    "log_every": (2, lambda spy: spy.rows("train/") / spy.ticks),
    "skip_bad_steps": (1, lambda spy: spy.run._bad_steps is None),
    "timeout_minutes": (9, lambda spy: spy.run._watchdog._seconds),
    "mirror": (
        "store",
        lambda spy: spy.run.config.mirror and bool(checkpoints_in_run(Path("store"))),
    ),
    "profile": (1, lambda spy: (spy.run.folder / "profile").exists()),
}
REFUSED = {
    **dict.fromkeys(["config", "data", "val_data", "test_data", "init", "resume"], "./missing"),
    **{"group_by": "(", "log_with": ["missing"], "restarts": 1, "auto_accumulate": True},
}
ONE_BY_ONE = {"job_name", "cache_dir", "epochs", "compile", "save_minutes", "max_hours", "mode"}
# It needs several processes, and acts in `run.prepare`: see `test_own_loop.py`.
ELSEWHERE = {"sync_batch_norm"}


def test_no_shared_flag_is_left_out():
    shared = {field.name for field in dataclasses.fields(RunConfig)} | {"lr"}
    assert shared == {*EFFECTS, *REFUSED, *ONE_BY_ONE, *ELSEWHERE}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_flag_has_its_effect_or_is_refused(name):
    unit = 8 if name == "policy" else 1
    base = settings_of(name) | BASE | {"steps": 2 * unit, "cache_dir": "cache"}
    plain = Spy(name, base | {"job_name": "plain"})
    assert plain.run.folder.name == "plain"
    assert not Path("home/.cache/steadyloop").exists()

    values = {flag: value for flag, (value, _) in EFFECTS.items()}
    values |= {flag: values[flag] * unit for flag in ("steps", "validate_every", "log_every")}
    changed = Spy(name, base | values)
    assert [flag for flag, (_, probe) in EFFECTS.items() if probe(changed) == probe(plain)] == []

    for flag, value in REFUSED.items():
        with pytest.raises(UserError):
            Spy(name, base | {"path": f"refused-{flag}", flag: value})
        assert not checkpoints_in_run(Path(f"refused-{flag}"))

    trained = str(plain.run.folder)
    assert Spy(name, base | {"path": trained, "mode": "test"}).ticks == 0
    assert len(results(trained)) == 2
    assert Spy(name, base | {"path": "branch", "resume": trained}).first_step == 2 * unit
    started = Spy(name, base | {"path": "init", "init": trained, "save_minutes": 1e-9, "seed": 2})
    assert started.initial_weights == plain.weights
    assert len(checkpoints_in_run(Path("init"))) == 2
    with pytest.raises(Stopped):
        Spy(name, base | {"path": "hurried", "max_hours": 1e-9})

    if name == "policy":
        assert Spy(name, base | {"path": "epochs", "epochs": 2}).updates == 2 * plain.updates
    else:
        assert Spy(name, base | {"path": "epochs", "epochs": 1e-4}).ticks == 1
    try:
        assert Spy(name, base | {"path": "compiled", "compile": True}).compiled
    except UserError as refusal:
        assert "--compile would have no effect" in str(refusal)
