"""The command lines, config files, run folders and checkpoints of the original ZITS and LaMa."""
