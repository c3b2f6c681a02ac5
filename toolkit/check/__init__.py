"""`steadyloop check`: whether a training script keeps the promises."""

import lazy_loader

# `__init__.pyi` lists the public names. Each loads on first use, to keep `--help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
