"""From NIfTI files on disk to training crops."""
