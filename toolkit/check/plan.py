"""How one launch of a checked script differs from the user's command."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    script: Path
    flags: tuple[str, ...]
    steps: int
    folder: Path
    """A temporary one, for the launch's runs, traces and output."""
    processes: int = 1
    plain: bool = False
    is_killed: bool = False
    """Kill each run once, and launch again, until the script ends."""
    is_neutral: bool = False
    """Take the documented exceptions out of play."""
    is_jittered: bool = False
    """Move each weight as far as rounding might, to see how far that moves the gradients."""
    follows: Path | None = None
    """The folder of a launch whose gradients replace this one's, once those are recorded.

    Every step then starts from the same weights in both. Otherwise Adam would grow a rounding error
    until it could not be told from a fault."""

    def trace_file(self, rank: int) -> Path:
        return self.folder / f"trace-{rank}"

    def output_file(self, rank: int) -> Path:
        return self.folder / f"output-{rank}"
