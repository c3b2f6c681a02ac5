from .inference import Inpainter as Inpainter
