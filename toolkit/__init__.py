"""What every training loop needs, whatever its task. `docs/toolkit.md` is the manual."""

import os

import lazy_loader

# OpenMP's threads wait for each other by spinning, for milliseconds. On busy cores that keeps the
# awaited thread from running, so they soon sleep instead. It is read when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# `__init__.pyi` lists the public names. Each loads on first use, to keep `--help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
