"""Where a run stands."""

from dataclasses import dataclass, field

from toolkit import observing


@dataclass
class Clock:
    """A counter of steps, samples and epochs.

    Args:
        batch_size: Samples per step, over all processes.
        epoch_size: Samples per epoch. Without it, call `tock()` yourself to end an epoch.
        step: The steps already taken.
        samples: The samples already drawn.
        epoch: The epochs already finished.
    """

    batch_size: int = 1
    epoch_size: int | None = None
    step: int = 0
    samples: int = 0
    epoch: int = 0
    previous_step: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.previous_step = self.step

    def tick(self, n: int = 1) -> None:
        """Advance by `n` steps of `batch_size` samples each."""
        if n < 0:
            raise ValueError(f"a clock cannot tick backwards (n={n})")
        self.previous_step = self.step
        self.step += n
        self.samples += n * self.batch_size
        if self.epoch_size:
            self.epoch = self.samples // self.epoch_size
        observing.observer.ticked(self)

    def tock(self) -> None:
        """End an epoch."""
        self.epoch += 1

    def every(self, n: int) -> bool:
        """Tell whether the last tick reached or crossed a multiple of `n` steps.

        With 0 it never has.
        """
        return n > 0 and self.step // n > self.previous_step // n

    def state_dict(self) -> dict[str, int]:
        """Return the three counters."""
        return {"step": self.step, "samples": self.samples, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Set the counters from `state`, as `state_dict` gave it."""
        self.step, self.samples, self.epoch = state["step"], state["samples"], state["epoch"]
        self.previous_step = self.step
