"""Mistakes and broken environments end in one message."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tests.harness import ROOT
from tests.rl.helpers import TOYS, policy, trained
from toolkit import UserError, newest_checkpoint


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"env": "CartPol-v1"}, "CartPol-v1 cannot be made.*Did you mean: `CartPole`"),
        ({"env": "nowhere:make"}, "nowhere:make cannot be imported"),
        ({"env": "numpy.random:rand"}, "numpy.random:rand is a float"),
        ({"env": "os:abort"}, "os:abort names a module of Python's own"),
        ({"env": TOYS + "Speech"}, "Speech has the unsupported action space Text"),
        ({"env": TOYS + "Sign", "env_kwargs.kind": "graph"}, "unsupported space Graph.*a.b/0"),
        ({"env": "Pendulum-v1", "native": True}, "Pendulum-v1 cannot be made.*vector entry point"),
        ({"env_kwargs.colour": "red"}, "CartPole-v1 takes no env_kwargs.colour"),
        ({"observe": ["image"]}, "observe names image"),
        ({"actions": 3}, "CartPole-v1 has only 2"),
        ({"losses.imitation": 1}, "need --expert"),
        ({"losses.dqn": 1}, "losses has no dqn"),
        ({"stages.warm.losses.dqn": 1}, "losses has no dqn"),
        ({"expert": TOYS + "nobody"}, "the expert .*nobody was not found"),
        ({"expert": "shortest_path"}, "MiniGrid environments only"),
        ({"env": TOYS + "Sign", "expert": TOYS + "answer"}, "answered ., but the policy has 3"),
        ({"stages.warm.gamma": 2}, "in the stage warm, gamma must be between 0 and 1"),
        ({"stages": {"../up": {}}}, "the stage name '../up'"),
        ({"data": "."}, "no loss uses --data"),
        ({"data": ".", "losses.demonstrations": 1}, "is not a dataset"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(values, message):
    with pytest.raises(UserError, match=message):
        trained(**values)
    assert not Path("run").exists()


def test_a_config_cannot_call_a_function_with_its_own_arguments():
    with pytest.raises(UserError, match="is given no env_kwargs"):
        trained(env="numpy:save", env_kwargs={"file": "made.npy", "arr": 1})
    assert not Path("made.npy").exists()


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("CartPole-v1", "gymnasium", "policy"), ("VizdoomBasic-v1", "vizdoom", "vizdoom")],
)
def test_a_missing_extra_is_named(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"{env} needs {module}.*\[{extra}\]"):
        trained(env=env)


@pytest.mark.parametrize(
    ("fault", "workers", "cause"),
    [
        ("exit", 1, "crashed: its process ended with status 7"),
        ("hang", 0, "gave no answer for 2 s"),
        ("hang", 1, "gave no answer for 2 s"),
        ("nan reward", 0, "returned a reward of nan"),
        ("nan observation", 0, "returned NaN or infinity in `observation`"),
    ],
)
def test_a_broken_environment_is_named_and_the_checkpoint_survives(fault, workers, cause):
    broken = {"env": TOYS + "Counter", "env_kwargs": {"fault": fault, "after": 10}, "timeout": 2}
    with pytest.raises(UserError, match=f"the environment {TOYS}Counter {cause}"):
        trained(**broken, envs=2, rollout_steps=4, save_every=8, workers=workers)
    assert newest_checkpoint("run").name == "step-00000016"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bug_in_an_environment_keeps_its_traceback(workers):
    with pytest.raises((KeyError, RuntimeError)) as caught:
        trained(env=TOYS + "Counter", env_kwargs={"fault": "raise"}, envs=2, workers=workers)
    shown = "".join(traceback.format_exception(caught.value))
    assert 'raise KeyError("a loose wire")' in shown
    assert f"This came from the environment {TOYS}Counter" in shown


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_time_spent_suspended_is_no_timeout(workers):
    code = f"""
import os, signal, time
import toolkit.distributed.processes  # As in a run, so that the worker need not import torch.
from recipes.rl.envs.pools import LocalPool, ProcessPool
main = os.getpid()
class Slow:
    def step(self, _):
        time.sleep(0.05)
        if not os.fork():
            os.kill(main, signal.SIGSTOP), time.sleep(2.5)
            os.kill(main, signal.SIGCONT), os._exit(0)
        os.wait()
        return "answered"
pool = ProcessPool(Slow, "slow", 2, 1) if {workers} else LocalPool(Slow, "slow", 2)
try:
    print(pool.call("step", {{0: None}}))
finally:
    pool.close()
"""
    assert "answered" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


@pytest.mark.parametrize("key", ["env", "expert"])
def test_a_config_file_imports_nothing(key):
    Path("planted.py").write_text("open('ran', 'w')")
    Path("theirs.yml").write_text(f"{key}: planted:make")
    with pytest.raises(UserError, match=f"If you trust it, add --{key} planted:make"):
        trained(preset="theirs.yml")
    assert not Path("ran").exists()


def test_several_processes_end_with_one_message_and_a_failing_status():
    broken = ("--env", TOYS + "Counter", "--env_kwargs.fault", "nan reward")
    outcome = policy("run", *broken, processes=2)
    assert outcome.codes[0] == 2
    assert outcome.output.count("returned a reward of nan") == 1
    assert "Traceback" not in outcome.output
