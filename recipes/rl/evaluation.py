"""Validating and testing a policy, or an expert, on fixed episodes."""

from recipes.rl.config import Config
from recipes.rl.data.episodes import GROUP, play
from recipes.rl.envs.pools import Pool
from recipes.rl.envs.sampler import Records
from recipes.rl.envs.seeds import Split, task_seeds
from recipes.rl.metrics import score
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.visualization import draw_test_episodes
from toolkit import Evaluation, Run, distributed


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
