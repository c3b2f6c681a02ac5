"""Experience to learn from: rollouts, returns, whole episodes and recorded demonstrations."""
