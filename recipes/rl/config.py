"""The policy recipe's settings."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

import toolkit
from recipes.rl.spaces import Spaces
from toolkit import RunConfig, Schedule, require
from toolkit.config import check_at_least, check_fractions

MAX_TASKS = 1_000_000


@dataclass
class Network:
    """The policy's size. Its encoders follow from the observations."""

    hidden: list[int] = field(default_factory=lambda: [64, 64])
    """The widths of the actor's layers, and of the critic's."""
    memory: Literal["none", "gru", "lstm"] = "none"
    """A recurrent core that the actor and the critic share."""
    memory_size: int = 64
    last_action: bool = False
    """Give the policy its last action as an input."""
    last_reward: bool = False
    """Give the policy its last reward as an input."""
    encoder: str | None = None
    """Your `module:function(name, input)`, which returns a module for that input, or None."""
    auxiliary_loss: str | None = None
    """Your `module:function(features, batch)`, or a module class, that gives each step a loss."""
    pixel_features: int = 256
    """The width of the layer that follows an image's convolutions."""
    log_std: float = 0.0
    """Continuous actions start with this log standard deviation, in units of half their range."""
    normalise_observations: bool = True
    """Standardise vectors and images by their running mean and variance."""
    normalise_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""

    def check(self) -> None:
        check_at_least(1, self, "memory_size", "pixel_features")
        require(all(width > 0 for width in self.hidden), "hidden must list positive widths")


@dataclass
class Stop:
    """The target that ends a stage early."""

    on: Literal["val", "train"] = "val"
    """Whether to watch each validation, or the last 100 training episodes."""
    metric: Literal["reward", "success", "ep_length"] = "reward"
    at_least: float | None = None
    """Stop once the metric is this high."""
    at_most: float | None = None
    """Stop once the metric is this low."""

    @property
    def is_set(self) -> bool:
        return self.at_least is not None or self.at_most is not None


@dataclass
class Stage:
    """A stage before the last. A setting left as null takes the run's value."""

    steps: int = 10_000
    losses: dict[str, float] = field(default_factory=lambda: {"ppo": 1.0})
    teacher_forcing: list[float] = field(default_factory=list)
    stop: Stop = field(default_factory=Stop)
    lr: float | None = None
    envs: int | None = None
    rollout_steps: int | None = None
    batch_size: int | None = None
    epochs: int | None = None
    demonstration_epochs: int | None = None
    gamma: float | None = None
    gae_lambda: float | None = None
    clip: float | None = None
    value_weight: float | None = None
    entropy_weight: float | None = None
    clip_norm: float | None = None
    save_every: int | None = None
    validate_every: int | None = None
    log_every: int | None = None


@dataclass
class Config(RunConfig):
    """Train a policy for a Gymnasium environment, by reinforcement, imitation or both."""

    recipe = "policy"
    presets = Path(__file__).parent / "presets"
    may_change = ("timeout", "tasks", "test_every", "pictures", "stop.*")
    gains_from_cpu_bf16 = False
    epochs_set_length = False

    data: str | None = None
    """Demonstrations, as `steadyloop record` writes them."""
    val_data: str | None = None
    """This is refused, because a policy is validated and tested in its environment."""
    steps: int = 100_000
    """Environment steps over all processes, rounded up to a rollout. Intervals count these too."""
    batch_size: int = 256
    """Steps in a minibatch, over all processes. With memory it holds whole environments."""
    workers: int | None = None
    """Subprocesses that share each process's environments. By default they step in-process."""
    save_every: int = 20_000
    validate_every: int = 20_000
    log_every: int = 2000

    env: str = "CartPole-v1"
    """A Gymnasium id, `module:id`, or `module:factory`."""
    env_kwargs: dict[str, bool | int | float | str | list[float] | list[str]] = field(
        default_factory=dict
    )
    """Arguments for a registered environment or an environment class, as --env_kwargs.NAME."""
    envs: int = 16
    """How many environments run, over all processes."""
    native: bool = False
    """Use the environment's own batched implementation. A factory is then given `num_envs`."""
    observe: list[str] = field(default_factory=list)
    """The keys of a Dict observation that the policy sees. By default it sees all."""
    actions: int | None = None
    """Use only this many discrete actions, from the first."""
    image_size: int = 84
    """Images are shrunk until no side is longer."""
    episode_limit: int = 10_000
    """An episode that lasts this long is truncated."""
    timeout: float = 60
    """Seconds to wait for the environments to answer. 0 waits for ever."""
    network: Network = field(default_factory=Network)

    losses: dict[str, float] = field(default_factory=lambda: {"ppo": 1.0})
    """Weights for any of ppo, a2c, value, imitation (of the expert) and demonstrations."""
    expert: str | None = None
    """`shortest_path` for MiniGrid, `uniform`, or your own `module:function`."""
    teacher_forcing: list[float] = field(default_factory=list)
    """How often the expert acts instead, at evenly spaced points of the stage: [1], [1, 0, 0]."""
    stop: Stop = field(default_factory=Stop)
    stages: dict[str, Stage] = field(default_factory=dict)
    """Stages that train first, in order, as --stages.NAME.KEY."""
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-3, decay="linear"))
    rollout_steps: int = 32
    """Steps that each environment takes between updates."""
    epochs: int = 8
    """Passes over each rollout."""
    demonstration_epochs: int = 1
    """Passes over each rollout's worth of demonstrations."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 0.95
    """The lambda of generalised advantage estimation. 1 gives plain discounted returns."""
    clip: float = 0.2
    """How far PPO lets the probability ratio move."""
    clip_decay: bool = False
    """Let `clip` fall to 0 over the stage."""
    clip_values: bool = False
    """Keep PPO's values within `clip` of the rollout's, too."""
    normalise_advantages: bool = True
    """Standardise PPO's advantages over the whole rollout."""
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    auxiliary_weight: float = 1.0
    """The weight of `network.auxiliary_loss`."""
    clip_norm: float = 0.5
    """The largest gradient norm. 0 turns clipping off."""

    tasks: int = 100
    """The number of test episodes."""
    val_tasks: int = 16
    """The number of validation episodes. None of them is a test or training episode."""
    greedy: bool = False
    """Validate and test with the likeliest action instead of a sampled one."""
    test_every: int = 0
    """Of many checkpoints, test only the nearest to each multiple of this many steps."""
    test_expert: bool = False
    """In test mode, test the expert instead of a checkpoint."""
    pictures: int = 2
    """The number of test episodes to draw, up to 8."""

    spaces: Spaces = field(default_factory=Spaces)

    def check(self) -> None:
        super().check()
        check_at_least(1, self, "envs", "actions", "episode_limit", "tasks", "val_tasks")
        check_at_least(1, self, "rollout_steps", "epochs", "demonstration_epochs")
        check_at_least(16, self, "image_size")
        check_at_least(0, self, "timeout", "test_every", "pictures", "clip", "clip_norm")
        check_at_least(0, self, "value_weight", "entropy_weight", "auxiliary_weight")
        check_fractions(self, "gamma", "gae_lambda")
        require(self.pictures <= 8, f"pictures must be at most 8, not {self.pictures}")
        require(
            max(self.tasks, self.val_tasks) <= MAX_TASKS,
            f"tasks and val_tasks must be at most {MAX_TASKS:,}",
        )
        require(not self.val_data, "val_data is not used: a policy is tested in its environment")
        require(
            not (self.native and (self.workers or self.needs_expert)),
            "native environments step as one batch, so they take no workers and no expert",
        )
        require(
            not self.test_expert or (self.expert and self.mode == "test"),
            "test_expert needs --expert and -m test",
        )
        require(
            not (self.stop.is_set and self.stop.on == "val") or self.validate_every,
            "stop watches the validation, which validate_every 0 turns off",
        )
        self._check_losses()

    def _check_losses(self) -> None:
        for name, weight in self.losses.items():
            require(weight >= 0, f"losses.{name} must be at least 0, not {weight}")
        require(any(self.losses.values()), "losses must give at least one loss a weight above 0")
        require(
            all(0 <= share <= 1 for share in self.teacher_forcing),
            f"teacher_forcing must list probabilities, not {self.teacher_forcing}",
        )
        require(
            self.expert or not self.needs_expert,
            "losses.imitation and teacher_forcing need --expert",
        )
        require(
            self.data or not self.losses.get("demonstrations"),
            "losses.demonstrations needs --data; `steadyloop record` makes some",
        )

    @property
    def code_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        """The keys that name code. A registered id or a built-in expert is plain data."""
        imported = (key for key in ("env", "expert") if ":" in (getattr(self, key) or ""))
        return "network.encoder", "network.auxiliary_loss", *imported

    @property
    def live_losses(self) -> dict[str, float]:
        """The losses in use that learn from the environments."""
        return {
            name: weight
            for name, weight in self.losses.items()
            if weight and name != "demonstrations"
        }

    @property
    def needs_expert(self) -> bool:
        return bool(self.losses.get("imitation")) or any(self.teacher_forcing)

    def progress(self, step: int) -> float:
        """Return how far `step` is through the stage's schedules, from 0 to 1."""
        return min(step / max(self.schedule_steps or self.steps, 1), 1.0)

    def clip_range(self, step: int) -> float:
        """Return how far PPO's probability ratio may move at `step`."""
        return self.clip * (1 - self.progress(step)) if self.clip_decay else self.clip

    def teacher_probability(self, step: int) -> float:
        """Return the probability that the expert's action replaces the policy's at `step`."""
        points = self.teacher_forcing or [0.0]
        return float(np.interp(self.progress(step), np.linspace(0, 1, len(points)), points))

    def describe_training(self) -> str:
        losses = " + ".join(f"{weight:g} {loss}" for loss, weight in self.losses.items() if weight)
        forcing = f", teacher forcing {self.teacher_forcing}" if self.teacher_forcing else ""
        return f"{'up to ' * self.stop.is_set}{self.steps:,} steps of {losses}{forcing}"

    def variant(self) -> list[str]:
        memory = self.network.memory
        return [self.env, "" if memory == "none" else memory]


def plan_stages(config: Config) -> list[Config]:
    """Return the config of each stage before the last."""
    stages = []
    for name, stage in config.stages.items():
        overrides = {key: value for key, value in vars(stage).items() if value is not None}
        schedule = replace(config.schedule, lr=overrides.pop("lr", config.schedule.lr))
        stages.append(
            toolkit.stage_config(config, name, type(config), **overrides, schedule=schedule)
        )
    return stages
