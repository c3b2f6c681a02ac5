"""Which fast forms have stepped aside in a run. Its processes and its later launches share that."""

from pathlib import Path
from typing import Literal

from toolkit import files
from toolkit.console import logger
from toolkit.distributed import processes

FALLBACKS_FILE = "fallbacks.json"
Form = Literal["compilation", "CUDA graphs"]


class Fallbacks:
    """The fast forms that have failed, each with its reason.

    Args:
        folder: The run folder, which keeps the record. Without one, nothing is kept.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.path = folder and folder / FALLBACKS_FILE
        has_record = self.path and self.path.is_file()
        self._reasons: dict[str, str] = files.read_json(self.path) if has_record else {}  # type: ignore[arg-type]
        self._unshared: dict[str, str] = {}
        self._announced: set[str] = set()

    def allows(self, form: Form) -> bool:
        """Whether `form` has not stepped aside."""
        return form not in self._reasons

    @property
    def has_news(self) -> bool:
        """Whether this process has met a failure that the others have yet to hear of."""
        return bool(self._unshared)

    def report(self, form: Form, reason: str) -> None:
        """Note that `form` failed, for `reason`. The whole run follows at the next `share`."""
        if not self.allows(form):
            return
        self._unshared.setdefault(form, reason)
        if self.path is None or processes.world_size() == 1:
            self.adopt(self._unshared)

    def share(self) -> None:
        """Adopt every process's failures. All must call it."""
        for reasons in processes.all_gather(self._unshared):
            self.adopt(reasons, writes=processes.rank() == 0)

    def adopt(self, reasons: dict[str, str], writes: bool = True) -> None:
        """Turn off the forms in `reasons` now, on this process, which `writes` the record."""
        new = {form: reason for form, reason in reasons.items() if form not in self._reasons}
        self._reasons |= new
        self._unshared = {
            form: reason for form, reason in self._unshared.items() if form not in self._reasons
        }
        if new and writes and self.path and self.path.parent.is_dir():
            files.write_json(self.path, self._reasons)
        for form in new:
            self.announce(form)

    def announce(self, form: str) -> None:
        """If `form` is off, say so, once."""
        if form in self._reasons and form not in self._announced:
            self._announced.add(form)
            retry = f". Delete {self.path} to try again" if self.path else ""
            logger.warning(f"going on without {form}: {self._reasons[form]}{retry}")


def first_line(error: BaseException) -> str:
    """What went wrong, without the pages that a compiler adds."""
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
