"""The config keys and checkpoints of the original SiamABC program."""
