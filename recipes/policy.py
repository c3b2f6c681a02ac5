"""Train a policy for any Gymnasium environment, by PPO, A2C, imitation or stages of them.

accelerate launch recipes/policy.py                                  # CartPole
accelerate launch recipes/policy.py --env MiniGrid-DoorKey-5x5-v0    # any other environment
accelerate launch recipes/policy.py -c minigrid_dagger               # DAgger, and then PPO
"""

import recipes.quick_help  # noqa: F401

import math
from contextlib import closing
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.rl.config import Config, plan_stages
from recipes.rl.data.demonstrations import Demonstrations, open_collectors
from recipes.rl.data.episodes import episode_pool
from recipes.rl.data.rollouts import Rollout, estimate_advantages, minibatches
from recipes.rl.envs.probing import with_spaces
from recipes.rl.evaluation import Scores, evaluate, run_test
from recipes.rl.loading import load_initial_weights, saved_spaces
from recipes.rl.losses import Prediction, check_losses, policy_losses
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.encoders import Pixels
from toolkit import (
    Run,
    earlier_stages,
    evaluating,
    launch,
    logger,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)

__all__ = ["Config", "train"]


def build(config: Config, run: Run) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return the prepared policy and its optimiser. `config.spaces` must be filled in."""
    model = ActorCritic(config.spaces, config.network).to(run.device)
    if run.is_fresh and config.init:
        load_initial_weights(model, config.init)
    # Compiling is not the default, because even a long run makes few updates.
    if config.compile and any(isinstance(layer, Pixels) for layer in model.modules()):
        run.performance.compile_regions(model, Pixels)
    model, optimizer = run.prepare(model, torch.optim.Adam(model.parameters(), eps=1e-5))
    # Only fp16 needs Accelerate's wrapper, which takes longer than a small policy's Adam step.
    return model, optimizer if run.accelerator.scaler else optimizer.optimizer


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    accelerator: Accelerator,
    config: Config,
    step: int,
) -> dict[str, Tensor]:
    """Train on one rollout for `config.epochs` epochs, and return the mean losses."""
    losses, clip = [], config.clip_range(step)
    for minibatch in minibatches(rollout, config, step):
        for batch in micro_batches(minibatch, accelerator, model):
            inputs = batch.observations, batch.state[0], batch.starts
            dist_params, values, _, *auxiliary = model(*inputs, batch)
            # By default: PPO's clipped objective, the value error and the entropy bonus.
            terms = policy_losses(Prediction(dist_params, values, clip, *auxiliary), batch, config)
            accelerator.backward(terms["loss"])
            losses.append({name: term.detach() for name, term in terms.items()})
        norm = step_optimizer(optimizer, accelerator, config.clip_norm or math.inf)
    assert norm is not None
    if accelerator.scaler:  # In fp16 a gradient may overflow, and then its step is only skipped.
        norm = norm.nan_to_num(0, 0)
    return mean_losses(losses) | {"grad_norm": norm}


def train_stage(run: Run[Config], recorded: Demonstrations | None, previous: Path | None) -> None:
    """Train or resume one stage, and test it. `previous` is the folder of the stage before it."""
    config, scores = run.config, Scores(run.config)
    model, optimizer = build(config, run)
    with open_collectors(config, recorded) as collectors, closing(episode_pool(config)) as pool:
        run.clock.batch_size = 1  # The clock counts environment steps, not minibatches.
        clock = run.resume(model=model, optimizer=optimizer, scores=scores, **collectors)
        if run.is_fresh and previous:
            load_initial_weights(model, previous)

        while not (run.finished or scores.is_good_enough):
            lr = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, lr)
            losses: dict[str, float] = {}
            # Experience comes from the environments, from demonstrations, or from both in turn.
            for source, collector in collectors.items():
                with evaluating(model) as network:
                    experience = collector.collect(network, clock.step)
                advantages = estimate_advantages(*experience.trace, config.gamma, config.gae_lambda)
                rollout = experience.with_advantages(advantages, config)
                terms = update(
                    model, optimizer, rollout, run.accelerator, collector.config, clock.step
                )
                # The normalisers change only now, so the update saw what the acting policy saw.
                network.observe(experience.seen)
                if source == "envs":
                    scores.add(experience.episodes)
                    losses |= experience.to_log(terms, config)
                else:
                    losses["demonstrations"] = terms["imitation"].item()
            clock.tick(experience.steps)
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
    """Train a policy through all of its stages, or resume its run, and then test it.

    Args:
        config: The settings. With `mode="test"`, only the test runs.

    Example:
        >>> train(load_config(Config, "cartpole", steps=50_000))
    """
    check_losses(config)
    config = with_spaces(config, saved_spaces(config))
    recorded = Demonstrations.load(config) if config.data and config.mode == "train" else None
    data = {"data": recorded.fingerprint} if recorded else {}

    previous = None
    for stage in earlier_stages(config, plan_stages(config), data):
        with Run(stage, data=data, best="reward") as run:
            train_stage(run, recorded, previous)
        previous = stage.folder

    with Run(config, data=data, best="reward") as run:
        if config.test_expert:
            with closing(episode_pool(config)) as pool:
                run_test(None, pool, run)
        else:
            train_stage(run, recorded, previous)


if __name__ == "__main__":
    launch(train, Config)
