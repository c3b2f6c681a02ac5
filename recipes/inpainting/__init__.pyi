from .inference import Inpainter as Inpainter
from .margins import grow_hole as grow_hole
