"""The rows of docs/speed.md, each measured and checked against its target."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    work: str
    measured: str
    target: str
    is_met: bool


@dataclass
class Bench:
    scratch: Path
    photos: str
    """A folder of JPEG files."""
    rehearses: bool
    """Run the GPU's rows at toy sizes, on any device. Their figures then mean nothing."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
