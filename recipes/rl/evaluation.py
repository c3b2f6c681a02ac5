"""Scoring a policy or an expert, on fixed episodes and on recent training episodes."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from recipes.rl.config import Config
from recipes.rl.data.episodes import GROUP, play
from recipes.rl.envs.pools import Pool
from recipes.rl.envs.sampler import Records, Split, task_seeds, with_failures
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.visualization import draw_test_episodes
from toolkit import Evaluation, Means, Run, distributed

RECENT_EPISODES = 100
_EPISODE_METRICS = ("reward", "success", "ep_length")


def evaluate(model: ActorCritic | None, split: Split, pool: Pool, config: Config) -> Evaluation:
    """Score the model, or else the expert, on the fixed validation or test tasks."""
    seeds = task_seeds(split, config.tasks if split == "test" else config.val_tasks)
    # Each process takes whole groups, so an episode's batch is the same for any process count.
    rank, world_size = distributed.rank(), distributed.world_size()
    tasks = [task for task in range(len(seeds)) if task // GROUP % world_size == rank]
    episodes = play(model, [seeds[task] for task in tasks], pool, config)
    records: Records = {}
    finished = zip(tasks, (episode.record for episode in episodes), strict=True)
    # The episodes are played lazily inside this call, so an error on any process stops them all.
    distributed.on_all_processes(lambda: records.update(finished))
    return score(records)


def run_test(model: ActorCritic | None, pool: Pool, run: Run[Config]) -> None:
    """Record the test result of the model, or else the expert, and log images of it."""
    config = run.config
    manner = "" if model is None else ", greedy" if config.greedy else ", sampled"
    run.record_test(
        evaluate(model, "test", pool, config),
        data=f"{config.env}, seeds 0 to {config.tasks - 1}{manner}",
        subject=None if model else f"the expert {config.expert}",
    )

    def draw() -> None:
        for name, image in draw_test_episodes(model, config).items():
            run.log_image(f"test/{name}" if model else f"test/expert_{name}", image)

    distributed.on_main_process(draw)


def score(records: Records) -> Evaluation:
    """Merge all processes' records, leaving out episodes that report `success: None`."""
    scored = {
        task: record
        for task, record in records.items()
        if record.keys() - {"task_info"} and record.get("success", 0) is not None
    }
    evaluation = Evaluation.gather(scored)
    if "success" in evaluation.means:
        evaluation.tasks = with_failures(evaluation.tasks)
        evaluation.means["success"] = fmean(task["success"] for task in evaluation.tasks)
    return evaluation


class Scores:
    """Recent training episodes and the latest validation, which decide early stopping."""

    def __init__(self, config: Config) -> None:
        self._stop = config.stop
        self._episodes: deque[dict[str, float]] = deque(maxlen=RECENT_EPISODES)
        self.training: dict[str, float] = {}
        self.validation: dict[str, float] = {}

    def add(self, episodes: Sequence[Mapping[str, Any]]) -> None:
        if not episodes:
            return
        self._episodes += (
            {key: value for key, value in record.items() if _is_number(value)}
            for record in episodes
        )
        means = Means()
        for record in with_failures(self._episodes):
            means.add(record)
        self.training = {
            key if key in _EPISODE_METRICS else f"info/{key}": mean
            for key, mean in means.local().items()
        }

    @property
    def is_good_enough(self) -> bool:
        """Whether the stage has met the target of `config.stop`."""
        stop = self._stop
        if not stop.is_set or (stop.on == "train" and len(self._episodes) < RECENT_EPISODES):
            return False
        means = self.training if stop.on == "train" else self.validation
        value = means.get(stop.metric, math.nan)
        is_high = stop.at_least is None or value >= stop.at_least
        return is_high and (stop.at_most is None or value <= stop.at_most)

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": list(self._episodes), "validation": self.validation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.add(state["episodes"])
        self.validation = state["validation"]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
