"""Train a policy for any Gymnasium environment, by PPO, A2C, imitation or stages of them."""

import recipes.quick_help  # noqa: F401

from contextlib import ExitStack, closing
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.rl.collector import Collector
from recipes.rl.config import Config
from recipes.rl.demonstrations import Demonstrations
from recipes.rl.envs.pools import Pool
from recipes.rl.envs.probing import with_spaces
from recipes.rl.envs.sampler import Record
from recipes.rl.envs.seeds import Split, task_seeds
from recipes.rl.episodes import episode_pool, own_tasks, play, score
from recipes.rl.losses import policy_losses
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.encoders import Pixels
from recipes.rl.optimizer import FlatAdam, last_norm
from recipes.rl.pictures import draw_test_episodes
from recipes.rl.rollouts import Rollout, minibatches
from recipes.rl.stages import Scores, describe_plan, earlier_stages
from recipes.rl.trained import find_policy
from toolkit import (
    Evaluation,
    Run,
    distributed,
    evaluating,
    launch,
    logger,
    mean_losses,
    micro_batches,
    require,
    set_learning_rate,
    step_optimizer,
)
from toolkit.checkpoint import load_weights


def build(config: Config, run: Run) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The prepared policy and its optimiser, for a config that has been through `with_spaces`."""
    accelerator, network = run.accelerator, ActorCritic(config.spaces, config.network)
    if config.compile:  # Never by default: `steps` counts the environments', and updates are few.
        run.performance.compile_regions(network, Pixels)
    model = accelerator.prepare(network)
    optimizer = FlatAdam(model, config.clip_norm)
    # Only fp16 needs Accelerate's wrapper, which costs more than the optimiser's step itself.
    return model, accelerator.prepare(optimizer) if accelerator.scaler else optimizer


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    accelerator: Accelerator,
    config: Config,
    step: int,
) -> dict[str, Tensor]:
    """Every epoch over one rollout."""
    clip = config.clip * (1 - config.progress(step) * config.clip_decay)
    losses = []
    for minibatch in minibatches(rollout, config, step):
        for batch in micro_batches(minibatch, accelerator, model):
            choices, values, _ = model(batch.observations, batch.state[0], batch.starts)
            losses.append(policy_losses(choices, values, batch, config, clip))
            accelerator.backward(losses[-1]["loss"])
        step_optimizer(optimizer, accelerator)
    return mean_losses(losses) | {"grad_norm": last_norm(optimizer)}


def learn_from(
    collector: Collector, model: nn.Module, optimizer: torch.optim.Optimizer, run: Run[Config]
) -> tuple[int, list[Record], dict[str, float]]:
    """Collect a rollout and update on it. Returns its steps, finished episodes and losses."""
    config, step = collector.config, run.clock.step
    with evaluating(model) as network:
        experience = collector.collect(network, step)
    losses = update(model, optimizer, experience.rollout, run.accelerator, config, step)
    # Only now, so that the update saw the observations as the acting policy did.
    network.observe(experience.seen)

    values = dict(zip(losses, torch.stack([*losses.values()]).tolist(), strict=True))
    if not experience.labelled:
        values.pop("imitation", None)
    if config.teacher_forcing:
        values["teacher_ratio"] = experience.forced / experience.steps
    return experience.steps, experience.episodes, values


def evaluate(model: ActorCritic | None, split: Split, pool: Pool, config: Config) -> Evaluation:
    """The model, or else the expert, on the fixed validation or test tasks."""
    seeds = task_seeds(split, config.tasks if split == "test" else config.val_tasks)
    tasks = own_tasks(len(seeds))
    records: dict[int, Record] = {}

    def play_own() -> None:
        episodes = play(model, [seeds[task] for task in tasks], pool, config)
        records.update(zip(tasks, (episode.record for episode in episodes), strict=True))

    distributed.on_all_processes(play_own)
    return score(records)


def test_and_draw(model: ActorCritic | None, pool: Pool, run: Run[Config]) -> None:
    config = run.config
    manner = "" if model is None else ", greedy" if config.greedy else ", sampled"
    run.record_test(
        evaluate(model, "test", pool, config),
        data=f"{config.env}, seeds 0 to {config.tasks - 1}{manner}",
        subject=None if model else f"the expert {config.expert}",
    )

    def draw() -> None:
        for name, picture in draw_test_episodes(model, config).items():
            run.log_image(f"test/{name}" if model else f"test/expert_{name}", picture)

    distributed.on_main_process(draw)


def open_collectors(
    config: Config, recorded: Demonstrations | None, stack: ExitStack
) -> dict[str, Collector]:
    """Where a stage's experience comes from: the environments, demonstrations, or both."""
    collectors = {"envs": Collector(config)} if config.live_losses else {}
    if recorded and config.losses.get("demonstrations"):
        collectors["demonstrations"] = recorded.collector(config)
    return {name: stack.enter_context(closing(one)) for name, one in collectors.items()}


def train_stage(
    run: Run[Config], start: str | Path | None, recorded: Demonstrations | None
) -> None:
    config = run.config
    model, optimizer = build(config, run)
    if start and run.is_fresh:
        load_weights(model, find_policy(start).weights("model"), start)

    with ExitStack() as stack:
        pool = stack.enter_context(closing(episode_pool(config)))
        collectors, scores = open_collectors(config, recorded, stack), Scores(config)
        run.clock.batch_size = 1  # A step here is one sample, not a minibatch of them.
        clock = run.resume(model=model, optimizer=optimizer, scores=scores, **collectors)

        while not (run.finished or scores.is_good_enough):
            rate = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, rate)
            steps, losses = 0, {}
            if "demonstrations" in collectors:
                steps, _, cloning = learn_from(collectors["demonstrations"], model, optimizer, run)
                losses["demonstrations"] = cloning["imitation"]
            if "envs" in collectors:
                steps, episodes, live = learn_from(collectors["envs"], model, optimizer, run)
                scores.add(episodes)
                losses |= live
            clock.tick(steps)
            run.log(losses, rate=rate, **scores.training)
            if run.validation_due or (scores.is_good_enough and config.validate_every):
                with evaluating(model) as network:
                    scores.validation = evaluate(network, "val", pool, config).means
                run.report("val", scores.validation)
            run.save_if_due()

        if scores.is_good_enough:
            logger.info(
                f"{config.stop.on} {config.stop.metric} met its target at step {clock.step}"
            )
        for _ in run.checkpoints_to_test(config.test_every):
            with evaluating(model) as network:
                test_and_draw(network, pool, run)


def train(config: Config) -> None:
    stages = [*earlier_stages(config).values(), config]
    require(
        not config.data or any(stage.losses.get("demonstrations") for stage in stages),
        "no loss uses --data; to imitate it, add --losses.demonstrations 1",
    )
    config = with_spaces(config)
    trains, recorded = config.mode == "train", None
    if trains and config.data:
        recorded = Demonstrations.load(Path(config.data).expanduser(), config.spaces)
    data = {"data": recorded.fingerprint} if recorded else {}

    with Run(config, data=data, best="reward") as run:
        if config.test_expert:
            with closing(episode_pool(config)) as pool:
                return test_and_draw(None, pool, run)
        start: str | Path | None = config.init
        if trains and run.is_fresh:
            logger.info(describe_plan(config))
            for stage in earlier_stages(run.config).values():
                with Run(stage, data=data, best="reward") as stage_run:
                    train_stage(stage_run, start, recorded)
                start = stage.folder
        train_stage(run, start, recorded)


if __name__ == "__main__":
    launch(train, Config)
