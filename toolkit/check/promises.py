"""The launches that test each promise, and the verdict on it."""

import dataclasses
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from toolkit.check import causes
from toolkit.check.differences import (
    Difference,
    first_difference_past_rounding,
    first_exact_difference,
)
from toolkit.check.launching import Launch, launch, preload
from toolkit.check.observer import NEEDS_RUN
from toolkit.check.trace import Plan, Trace
from toolkit.errors import UserError, require

REPEAT = "The same command gives the same bits"
RESUME = "Killed and resumed, it gives the same bits"
PROCESSES = "Two processes train as one does"
RESUME_ON_TWO = "Killed and resumed on two processes, it gives the same bits"
EVALUATION = "Two processes score as one does"
PLAIN = "The optimised path trains as --plain does"

_TRAINING_KINDS = ("clock", "learning rate", "gradient", "weight")


@dataclass
class Verdict:
    promise: str
    outcome: Literal["holds", "exception", "BROKEN", "not checked"]
    finding: str = ""
    cause: str = ""


class Promises:
    """The tests of the promises. The script's first, undisturbed launch is the reference for all.

    Args:
        plan: The user's command. Each launch gets a folder inside its folder.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._launches = plan, 0
        self._timeout: float | None = None
        self._jittered: dict[Plan, Trace] = {}
        started = time.monotonic()
        self._reference = self._launch()
        self._timeout = 120 + 20 * (time.monotonic() - started)
        if self._reference.failure:
            raise UserError(f"{plan.script.name} cannot be checked. {self._reference.failure}")
        ticks = max((tick for _, tick in self._reference.traces[0].steps), default=0)
        require(ticks, f"{NEEDS_RUN}, and {plan.script.name} took no such step")
        preload(self._reference.traces[0].libraries)

    def verdicts(self) -> Iterator[Verdict]:
        repeat, resume = self._repeat_and_resume()
        yield from (repeat, resume)
        if repeat.outcome != "holds":
            for promise in (PROCESSES, EVALUATION, RESUME_ON_TWO, PLAIN):
                yield Verdict(promise, "not checked", "needs a run that repeats")
            return
        two = self._launch(processes=2, follows=self._reference.plan.folder)
        verdict, reference, other = self._to_rounding(PROCESSES, two, ("sample", *_TRAINING_KINDS))
        yield verdict
        yield _evaluation(reference, other)
        if two.failure or resume.outcome != "holds":
            needs = "a launch on two processes" if two.failure else "a resume on one process"
            yield Verdict(RESUME_ON_TWO, "not checked", f"needs {needs}")
        else:
            killed = self._launch(processes=2, follows=two.plan.follows, is_killed=True)
            yield _resume(RESUME_ON_TWO, two, killed)
        plain = self._launch(plain=True, follows=self._reference.plan.folder)
        yield self._to_rounding(PLAIN, plain, _TRAINING_KINDS)[0]

    def _launch(self, **changes: Any) -> Launch:
        self._launches += 1
        folder = self._plan.folder / str(self._launches)
        outcome = launch(dataclasses.replace(self._plan, folder=folder, **changes), self._timeout)
        shutil.rmtree(folder / "runs", ignore_errors=True)
        return outcome

    @cached_property
    def _neutral_reference(self) -> Launch:
        return self._launch(is_neutral=True)

    def _repeat_and_resume(self) -> tuple[Verdict, Verdict]:
        """Test both promises with one launch, which is a repeat until it is killed."""
        reference, killed = self._reference, self._launch(is_killed=True)
        trace, first = killed.traces[0], first_exact_difference(reference.traces, killed.traces)
        if first and first.key.tick < trace.killed.get(first.key.run, first.key.tick + 1):
            cause = causes.why_not_repeated(first)
            repeat = _failed(REPEAT, killed) if not first.found else None
            unchecked = Verdict(RESUME, "not checked", "needs a run that repeats")
            return repeat or _broken(REPEAT, first, reference, cause), unchecked
        require(trace.killed, "the run ended before it could be killed; give it more --steps")
        return Verdict(REPEAT, "holds"), _resume(RESUME, reference, killed)

    def _to_rounding(
        self, promise: str, other: Launch, kinds: tuple[str, ...]
    ) -> tuple[Verdict, Launch, Launch]:
        """Compare `other` with the reference.

        Return the verdict and the two launches that it rests on.
        """
        reference, original = self._reference, other
        if failed := _failed(promise, other):
            return failed, reference, other
        first = self._first_difference(reference, other, kinds)
        if not first:
            return Verdict(promise, "holds"), reference, other

        if not self._neutral_reference.failure:
            changes = {"processes": other.plan.processes, "plain": other.plan.plain}
            follows = self._neutral_reference.plan.folder
            neutral = self._launch(is_neutral=True, follows=follows, **changes)
            if not neutral.failure:
                reference, other = self._neutral_reference, neutral
                first = self._first_difference(reference, other, kinds)
        if first and promise == PLAIN:
            return _broken(promise, first, reference, causes.WHY_PLAIN_DIFFERS), reference, other
        if first:
            cause = causes.why_processes_differ(first, reference.traces[0], other.traces)
            return _broken(promise, first, reference, cause), reference, other
        return Verdict(promise, "exception", self._exceptions(original)), reference, other

    def _first_difference(
        self, reference: Launch, other: Launch, kinds: tuple[str, ...]
    ) -> Difference | None:
        trace, plan = reference.traces[0], reference.plan
        first = first_difference_past_rounding(trace, other.traces, kinds)
        if not (first and first.key.kind == "gradient"):
            return first
        if plan not in self._jittered:
            changes = {"is_neutral": plan.is_neutral, "follows": plan.folder}
            self._jittered[plan] = self._launch(is_jittered=True, **changes).traces[0]
        return first_difference_past_rounding(trace, other.traces, kinds, self._jittered[plan])

    def _exceptions(self, other: Launch) -> str:
        expected, found = self._reference.traces[0], [*self._neutral_reference.traces[0].draws]
        if not found or first_difference_past_rounding(expected, other.traces, ["batch sum"]):
            found.append("the collator's draws or pairs")
        return f"these differ, as documented: {'; '.join(found)}. Without them it holds"


def _resume(promise: str, reference: Launch, killed: Launch) -> Verdict:
    if failed := _failed(promise, killed):
        return failed
    trace = killed.traces[0]
    if not all(trace.resumed.get(run) for run in trace.killed):
        cause = "the loop does not call `run.save_if_due()`, or each launch has another run folder"
        return Verdict(promise, "BROKEN", "the next launch started again from the beginning", cause)
    if first := first_exact_difference(reference.traces, killed.traces):
        cause = causes.why_not_resumed(first, killed.plan.processes)
        return _broken(promise, first, reference, cause)
    return Verdict(promise, "holds")


def _evaluation(reference: Launch, two: Launch) -> Verdict:
    trace = reference.traces[0]
    if not any(key.kind == "score" for key in trace.summaries):
        return Verdict(EVALUATION, "not checked", "the script reports no validation or test")
    if two.failure or first_difference_past_rounding(trace, two.traces, ["weight"]):
        return Verdict(EVALUATION, "not checked", "needs the same weights on two processes")
    if first := first_difference_past_rounding(trace, two.traces, ["score"]):
        return _broken(EVALUATION, first, reference, causes.why_scores_differ(first))
    return Verdict(EVALUATION, "holds")


def _failed(promise: str, other: Launch) -> Verdict | None:
    return (
        Verdict(promise, "BROKEN", f"the launch failed. {other.failure}") if other.failure else None
    )


def _broken(promise: str, first: Difference, reference: Launch, cause: str) -> Verdict:
    return Verdict(promise, "BROKEN", causes.describe(first, reference.traces[0]), cause)
