"""What a stage starts from: its settings, its weights and its optimiser's moments."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from recipes.rl.config import Config, plan_stages
from recipes.rl.loading import find_policy, load_network
from tests.harness import final_weights
from tests.rl.helpers import trained
from toolkit import load_config, newest_checkpoint
from toolkit.checkpoint.plain_state import read_state

FLAT_RUN = Path(__file__).parents[1] / "formats/0.2.0/policy/run"
TINY = {"envs": 2, "rollout_steps": 8, "tasks": 1, "episode_limit": 5}


def test_a_stage_overrides_the_runs_learning_rate():
    config = load_config(Config, None, lr=0.25, stages={"fast": {"lr": 0.5}, "same": {"steps": 1}})
    assert [stage.schedule.lr for stage in (*plan_stages(config), config)] == [0.5, 0.25, 0.25]


def test_init_feeds_the_first_stage_and_each_stage_the_next_without_a_warning(capsys):
    trained("start", **TINY, steps=16, seed=5)
    stages = {"idle": {"steps": 0}, "busy": {"steps": 32, "lr": 0.1}}
    trained(**TINY, init="start", stages=stages, steps=0)
    start, idle, busy, last = map(
        final_weights, ("start", "run/stages/idle", "run/stages/busy", "run")
    )
    torch.testing.assert_close(idle, start, atol=0, rtol=0)
    torch.testing.assert_close(last, busy, atol=0, rtol=0)
    assert not torch.equal(last["model.twins.weight1"], start["model.twins.weight1"])
    assert "has no effect" not in capsys.readouterr().err


def test_moments_that_were_stored_flat_reach_each_parameter(monkeypatch):
    shutil.copytree(FLAT_RUN, "run")
    checkpoint = newest_checkpoint("run")
    flat = read_state(checkpoint / "state.pt")["optimizer"]["state"][0]
    weights = load_file(checkpoint / "model.safetensors")
    names = [name for name, _ in load_network(find_policy("run"))[0].named_parameters()]
    shapes, states, step = [weights[name].shape for name in names], [], torch.optim.Adam.step

    def watched_step(adam, *arguments):
        parameters = adam.param_groups[0]["params"]
        states.append([{k: v.clone() for k, v in adam.state[p].items()} for p in parameters])
        return step(adam, *arguments)

    monkeypatch.setattr(torch.optim.Adam, "step", watched_step)
    trained("run", "run/config.yml", steps=64, greedy=False, tasks=2)

    first = states[0]
    assert [moments["step"] for moments in first] == [flat["step"]] * len(names)
    for old, new in (("mean", "exp_avg"), ("square", "exp_avg_sq")):
        assert flat[old].any()
        assert [moments[new].shape for moments in first] == shapes
        assert torch.equal(torch.cat([moments[new].flatten() for moments in first]), flat[old])
