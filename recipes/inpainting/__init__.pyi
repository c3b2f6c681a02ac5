from .compositing import grow_hole as grow_hole
from .inference import Inpainter as Inpainter
