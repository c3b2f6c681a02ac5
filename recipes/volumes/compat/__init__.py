"""Reading the settings and checkpoints of the original project (Zhou et al., IPMI 2023)."""
