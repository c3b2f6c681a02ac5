"""The SiamABC network. Attribute names are the keys of the published checkpoints."""
