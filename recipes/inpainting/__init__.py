"""Inpainting with ZITS and LaMa. `docs/inpainting.md` describes the public names."""

import lazy_loader

# The names are in `__init__.pyi`, and load on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
