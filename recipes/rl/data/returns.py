"""Advantages and returns (Schulman et al. 2016). Arrays are `[time, environments]`."""

import numpy as np

from recipes.rl.networks.normalisers import global_moments


def estimate_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """`next_values` holds the value of what each step led to, and 0 after a termination."""
    advantages = rewards + gamma * next_values - values
    carried = gamma * gae_lambda * ~ended
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += carried[step] * advantages[step + 1]
    return advantages


def standardise(advantages: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """By the mean and sample deviation of the `counted` steps of every process."""
    count, mean, variance = global_moments(advantages[counted])
    if count < 2:
        return advantages
    return (advantages - mean) / (np.sqrt(variance * count / (count - 1)) + 1e-5)
