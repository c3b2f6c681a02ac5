"""ZITS's own command lines, config files and run folders, rewritten as this project's flags.

Nothing else in the recipe knows of them.
"""

from recipes.inpainting.zits.ftr_train import ftr_flags
from recipes.inpainting.zits.tsr_train import tsr_flags

__all__ = ["ftr_flags", "tsr_flags"]
