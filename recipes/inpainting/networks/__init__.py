"""The networks. Their attribute names are the keys of the published checkpoints."""
