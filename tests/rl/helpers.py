from pathlib import Path

from recipes.policy import Config, train
from recipes.rl.envs.probing import with_spaces
from tests.harness import results, run_script
from toolkit import load_config

TOYS = "tests.rl.toys:"
QUICK = {"threads": 1, "validate_every": 0, "tasks": 32, "pictures": 0, "greedy": True}


def configured(preset=None, **values):
    return with_spaces(load_config(Config, preset, **values))


def trained(path="run", preset=None, **values):
    """Train in this process, and return the test's result."""
    train(load_config(Config, preset, path=path, **QUICK | values))
    return results(Path(path))[-1]


def policy(path, *flags, **options):
    return run_script("recipes/policy.py", "--path", path, "--threads", 1, *flags, **options)
