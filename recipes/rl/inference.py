"""Acting with a trained policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from recipes.rl.loading import find_policy, load_network
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.spaces import EnvError, stack
from toolkit import UserError, require
from toolkit.data import rng_for


class Policy:
    """A trained policy that acts in one environment at a time.

    `Policy(model, ...)` is the same as `Policy.load(model, ...)`. Neither opens an environment.

    Args:
        model: A run folder, a checkpoint, an exported folder or a Hub id.
        greedy: Take the likeliest action instead of sampling. The default is as in validation.
        device: Where the network runs. Without image inputs the CPU is usually fastest.
        encoder: The `module:function` of a policy that was trained with `--network.encoder`.

    Example:
        >>> policy = Policy.load("runs/policy/demo-CartPole-v1", greedy=True)
        >>> observation, info = env.reset()
        >>> policy.reset()
        >>> action = policy.act(observation, info)
    """

    def __init__(
        self,
        model: str | Path,
        *,
        greedy: bool | None = None,
        device: str = "cpu",
        encoder: str | None = None,
    ) -> None:
        network, config = load_network(find_policy(model), encoder)
        self._needs_reward = config.network.last_reward
        self._network, self._spaces = network.to(device), config.spaces
        self._is_greedy = config.greedy if greedy is None else greedy
        self._rng = np.random.default_rng()
        self.reset()

    @classmethod
    def load(cls, model: str | Path, **options: Any) -> Self:
        """Load a trained policy. The options are the class's `greedy`, `device` and `encoder`."""
        return cls(model, **options)

    def reset(self, seed: int | None = None) -> None:
        """Clear the recurrent state. Call it before each episode.

        Args:
            seed: The seed of the sampled actions. Seed n repeats those of test task n.
        """
        self._state = self._network.blank_state(1)
        self._last_action: Any = None
        if seed is not None:
            self._rng = rng_for(seed, "actions")

    def act(
        self, observation: Any, info: Mapping[str, Any] | None = None, reward: float | None = None
    ) -> Any:
        """Choose an action, in the form that `env.step` takes.

        Args:
            observation: What `env.reset` or `env.step` returned.
            info: The `info` that came with it. It is needed only if it holds the `action_mask`.
            reward: The reward that came with it. It is needed only with `network.last_reward`,
                and is ignored at an episode's first step.
        """
        spaces, distribution = self._spaces, distribution_for(self._spaces)
        is_first = self._last_action is None
        require(
            is_first or reward is not None or not self._needs_reward,
            "this policy sees its last reward; call act(observation, info, reward)",
        )
        feedback = spaces.feedback(self._last_action, 0.0 if is_first else reward)
        try:
            seen = stack([spaces.read(observation, info or {}) | feedback])
            spaces.check_values(seen)
        except EnvError as error:
            raise UserError(f"the environment {error}") from None
        dist_params, _, self._state = self._network.step(seen, self._state, np.zeros(1, bool))
        noise = distribution.noise(self._rng, spaces.actions) * (not self._is_greedy)
        self._last_action = distribution.sample(dist_params[0], noise).tolist()
        return spaces.for_env(self._last_action)
