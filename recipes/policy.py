"""Train a policy for any Gymnasium environment, by PPO, A2C, imitation or stages of them."""

import recipes.quick_help  # noqa: F401

from contextlib import ExitStack, closing
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.rl.closed_form import Backward, Passes, fastest_passes
from recipes.rl.config import Config
from recipes.rl.data.collector import Collector
from recipes.rl.data.demonstrations import Demonstrations
from recipes.rl.data.episodes import episode_pool
from recipes.rl.data.rollouts import Rollout, minibatches
from recipes.rl.envs.probing import with_spaces
from recipes.rl.envs.sampler import Record
from recipes.rl.evaluation import evaluate, run_test
from recipes.rl.loading import load_initial_weights, saved_spaces
from recipes.rl.losses import Prediction, policy_losses
from recipes.rl.metrics import Scores
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.performance import FlatAdam, last_norm, optimize
from recipes.rl.stages import check_stages, plan_stages
from toolkit import (
    Run,
    earlier_stages,
    evaluating,
    files,
    launch,
    logger,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)


def build(config: Config, run: Run) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The prepared policy and its optimiser, for a config that has been through `with_spaces`."""
    accelerator, network = run.accelerator, ActorCritic(config.spaces, config.network)
    # Only on request: `steps` counts environment steps, so even a long run makes few updates.
    model = accelerator.prepare(optimize(network, run.performance) if config.compile else network)
    optimizer = FlatAdam(model, config.clip_norm)
    # Only fp16 needs Accelerate's wrapper, which costs more than the optimiser's step itself.
    return model, accelerator.prepare(optimizer) if accelerator.scaler else optimizer


def backward(
    model: nn.Module, batch: Rollout, clip: float, accelerator: Accelerator, config: Config
) -> dict[str, Tensor]:
    """The forward pass, the losses and the backward pass for one micro-batch."""
    inputs = batch.observations, batch.state[0], batch.starts
    dist_params, values, _, *auxiliary = model(*inputs, batch)
    losses = policy_losses(Prediction(dist_params, values, clip, *auxiliary), batch, config)
    accelerator.backward(losses["loss"])
    return losses


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    accelerator: Accelerator,
    config: Config,
    step: int,
    backward: Backward = backward,
) -> dict[str, Tensor]:
    """Train on one rollout for `config.epochs` epochs. Returns the mean losses."""
    clip = config.clip * (1 - config.progress(step) * config.clip_decay)
    losses = []
    for minibatch in minibatches(rollout, config, step):
        for batch in micro_batches(minibatch, accelerator, model):
            losses.append(backward(model, batch, clip, accelerator, config))
        step_optimizer(optimizer, accelerator)
    return mean_losses(losses) | {"grad_norm": last_norm(optimizer)}


def learn_from(
    collector: Collector,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    run: Run[Config],
    passes: Passes,
) -> tuple[int, list[Record], dict[str, float]]:
    """Collect a rollout and update on it. Returns its steps, finished episodes and losses."""
    config, step = collector.config, run.clock.step
    with evaluating(model) as network:
        experience = collector.collect(network, step, passes.act)
    rollout = experience.rollout
    losses = update(model, optimizer, rollout, run.accelerator, config, step, passes.backward)
    # After the update, so that it normalised the observations as the acting policy did.
    network.observe(experience.seen)

    values = dict(zip(losses, torch.stack([*losses.values()]).tolist(), strict=True))
    if not experience.labelled:
        values.pop("imitation", None)
    if config.teacher_forcing:
        values["teacher_ratio"] = experience.forced / experience.steps
    return experience.steps, experience.episodes, values


def open_collectors(
    config: Config, recorded: Demonstrations | None, stack: ExitStack
) -> dict[str, Collector]:
    """Where a stage's experience comes from: the environments, demonstrations, or both."""
    collectors = {"envs": Collector(config)} if config.live_losses else {}
    if recorded and config.losses.get("demonstrations"):
        collectors["demonstrations"] = recorded.collector(config)
    return {name: stack.enter_context(closing(collector)) for name, collector in collectors.items()}


def train_stage(run: Run[Config], init: str | Path | None, recorded: Demonstrations | None) -> None:
    """The training loop. A new run starts from the weights of the model `init`, if any."""
    config = run.config
    model, optimizer = build(config, run)
    if init and run.is_fresh:
        load_initial_weights(run.accelerator.unwrap_model(model), init)
        run.start_at(0)

    with ExitStack() as stack:
        pool = stack.enter_context(closing(episode_pool(config)))
        collectors, scores = open_collectors(config, recorded, stack), Scores(config)
        run.clock.batch_size = 1  # The clock counts environment steps, not minibatches.
        clock = run.resume(model=model, optimizer=optimizer, scores=scores, **collectors)
        learner = model, optimizer, run, fastest_passes(backward, model, run)

        while not (run.finished or scores.is_good_enough):
            lr = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, lr)
            steps, losses = 0, {}
            if "demonstrations" in collectors:
                steps, _, cloning = learn_from(collectors["demonstrations"], *learner)
                losses["demonstrations"] = cloning["imitation"]
            if "envs" in collectors:
                steps, episodes, live = learn_from(collectors["envs"], *learner)
                scores.add(episodes)
                losses |= live
            clock.tick(steps)
            run.log(losses, lr=lr, **scores.training)
            if run.validation_due or (scores.is_good_enough and config.validate_every):
                with evaluating(model) as network:
                    scores.validation = evaluate(network, "val", pool, config).means
                run.report("val", scores.validation)
            run.save_if_due()

        if scores.is_good_enough:
            stop = config.stop
            logger.info(f"{stop.on} {stop.metric} met its target at step {clock.step}")
        for _ in run.checkpoints_to_test(config.test_every):
            with evaluating(model) as network:
                run_test(network, pool, run)


def train(config: Config) -> None:
    """Train a policy through all of its stages and test it, or in test mode only test it.

    Args:
        config: The settings, for example `load_config(Config, "cartpole", steps=50_000)`.
    """
    check_stages(config)
    config = with_spaces(config, saved_spaces(config))
    trains, recorded = config.mode == "train", None
    if trains and config.data:
        recorded = Demonstrations.load(files.user_path(config.data), config.spaces)
    data = {"data": recorded.fingerprint} if recorded else {}

    init: str | Path | None = config.init
    for stage in earlier_stages(config, plan_stages(config), data):
        with Run(stage, data=data, best="reward") as run:
            train_stage(run, init, recorded)
        init = stage.folder

    with Run(config, data=data, best="reward") as run:
        if config.test_expert:
            with closing(episode_pool(config)) as pool:
                return run_test(None, pool, run)
        train_stage(run, init, recorded)


if __name__ == "__main__":
    launch(train, Config)
