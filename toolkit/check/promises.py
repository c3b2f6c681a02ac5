"""The launches that test each promise, and the verdict on it."""

import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from toolkit.check import causes
from toolkit.check.differences import Difference, first_exact_difference, first_past_rounding
from toolkit.check.launching import Launch, launch, preload
from toolkit.check.trace import Plan, Trace
from toolkit.check.working_folder import holds_checkpoint
from toolkit.errors import require

REPEAT = "The same command gives the same bits"
RESUME = "Killed and resumed, it gives the same bits"
PROCESSES = "Two processes train as one does"
RESUME_ON_TWO = "Killed and resumed on two processes, it gives the same bits"
EVALUATION = "Two processes score as one does"
PLAIN = "The optimised path trains as --plain does"

Kinds = tuple[str, ...]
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
        self._launches, self._timeout = 0, 0.0
        self._jittered: dict[Plan, Trace] = {}
        nearby = frozenset([*Path.cwd().glob("*"), *Path.cwd().parent.glob("*")]) - {Path.cwd()}
        hidden = set(filter(holds_checkpoint, nearby))
        while True:
            self._plan, started = replace(plan, visible=nearby - hidden), time.monotonic()
            self._reference = self._launch()
            failure, trace = self._reference.failure, self._reference.traces[0]
            # Data and pretrained weights look like checkpoints. The error usually names them.
            words = re.split(r"[\s/'\"`:,]+", failure or "")
            needed = {path for path in hidden if path.name in words}
            if not (failure and hidden and (needed or not trace.summaries)):
                break
            hidden -= needed or hidden
        require(not failure, f"{plan.script.name} cannot be checked. {failure}")
        self._timeout = 120 + 20 * (time.monotonic() - started)
        self._has_run = any(tick for _, tick in trace.steps)
        problem = "never stepped a torch optimiser. If it found a finished run, give it {dir}"
        require(self._has_run or trace.rows, f"{plan.script.name} {problem}")
        self._plan = replace(self._plan, updates=len(trace.rows))
        preload(trace.libraries)

    def verdicts(self) -> Iterator[Verdict]:
        resume = self._kill_and_resume()
        # Launches that match across a kill have repeated too.
        repeat = Verdict(REPEAT, "holds") if resume.outcome == "holds" else self._repeat()
        needs = "needs a `Run`" if repeat.outcome == "holds" else "needs a run that repeats"
        yield repeat
        yield resume if repeat.outcome == "holds" else Verdict(RESUME, "not checked", needs)
        if repeat.outcome != "holds" or not self._has_run:
            for promise in (PROCESSES, EVALUATION, RESUME_ON_TWO, PLAIN):
                yield Verdict(promise, "not checked", needs)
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
        outcome = launch(replace(self._plan, folder=folder, **changes), self._timeout)
        shutil.rmtree(folder / "runs", ignore_errors=True)
        return outcome

    @cached_property
    def _neutral_reference(self) -> Launch:
        return self._launch(is_neutral=True)

    def _repeat(self) -> Verdict:
        reference, again = self._reference, self._launch()
        if not (first := first_exact_difference(reference.traces, again.traces)):
            return Verdict(REPEAT, "holds")
        cause = causes.why_not_repeated(first, reference.traces[0], again.traces[0])
        return _failed(REPEAT, again) or _broken(REPEAT, first, reference, cause)

    def _kill_and_resume(self) -> Verdict:
        if self._has_run:
            return _resume(RESUME, self._reference, self._launch(is_killed=True))
        trace, count = self._reference.traces[0], self._plan.updates
        # Beside its checkpoints, a script may save its best weights or some samples.
        saves = [tick for tick, is_whole in trace.saves.items() if is_whole] or [*trace.saves]
        if not (saves := [tick for tick in saves if tick < count - 1]):
            never = not trace.saves and max(key.tick for key in trace.summaries) == count
            finding = f"it saved nothing to resume from in {count} updates. Have it save sooner"
            return Verdict(RESUME, "BROKEN" if never else "not checked", finding)
        # Of two saves in a row, one is likely to fall in the middle of an epoch.
        kills = tuple(sorted({saves[0], *saves[len(saves) // 2 :][:2]}))
        verdict = _resume(RESUME, self._reference, self._launch(kills_after=kills))
        extent = f"{count} updates compared, with kills after the saves at {str(list(kills))[1:-1]}"
        return replace(verdict, finding=verdict.finding or extent)

    def _to_rounding(
        self, promise: str, other: Launch, kinds: Kinds
    ) -> tuple[Verdict, Launch, Launch]:
        """Compare `other` with the reference.

        Return the verdict and the two launches that it rests on.
        """
        reference, original = self._reference, other
        if failed := _failed(promise, other):
            return failed, reference, other
        if not (first := self._first_difference(reference, other, kinds)):
            return Verdict(promise, "holds"), reference, other

        if not self._neutral_reference.failure:
            changes = {"processes": other.plan.processes, "plain": other.plan.plain}
            follows = self._neutral_reference.plan.folder
            neutral = self._launch(is_neutral=True, follows=follows, **changes)
            if not neutral.failure:
                reference, other = self._neutral_reference, neutral
                first = self._first_difference(reference, other, kinds)
        if not first:
            return Verdict(promise, "exception", self._exceptions(original)), reference, other
        cause = causes.WHY_PLAIN_DIFFERS
        if promise != PLAIN:
            cause = causes.why_processes_differ(first, reference.traces[0], other.traces)
        return _broken(promise, first, reference, cause), reference, other

    def _first_difference(self, one: Launch, other: Launch, kinds: Kinds) -> Difference | None:
        trace, plan = one.traces[0], one.plan
        first = first_past_rounding(trace, other.traces, kinds)
        if not (first and first.key.kind == "gradient"):
            return first
        if plan not in self._jittered:
            changes = {"is_neutral": plan.is_neutral, "follows": plan.folder}
            self._jittered[plan] = self._launch(is_jittered=True, **changes).traces[0]
        return first_past_rounding(trace, other.traces, kinds, self._jittered[plan])

    def _exceptions(self, other: Launch) -> str:
        expected, found = self._reference.traces[0], [*self._neutral_reference.traces[0].draws]
        if not found or first_past_rounding(expected, other.traces, ["batch sum"]):
            found.append("the collator's draws or pairs")
        return f"these differ, as documented: {'; '.join(found)}. Without them it holds"


def _resume(promise: str, reference: Launch, killed: Launch) -> Verdict:
    if failed := _failed(promise, killed):
        return failed
    trace = killed.traces[0]
    if not trace.killed:
        return Verdict(promise, "not checked", "it ended before it could be killed")
    if 0 in trace.resumed.values():
        cause = causes.WHY_RUN_RESTARTS if trace.steps else causes.WHY_SCRIPT_RESTARTS
        return Verdict(promise, "BROKEN", "the next launch started again from the beginning", cause)
    if first := first_exact_difference(reference.traces, killed.traces):
        cause = causes.why_not_resumed(first, reference.traces[0], killed.traces)
        return _broken(promise, first, reference, cause)
    return Verdict(promise, "holds")


def _evaluation(reference: Launch, two: Launch) -> Verdict:
    trace = reference.traces[0]
    if not any(key.kind == "score" for key in trace.summaries):
        return Verdict(EVALUATION, "not checked", "the script reports no validation or test")
    if two.failure or first_past_rounding(trace, two.traces, ["weight"]):
        return Verdict(EVALUATION, "not checked", "needs the same weights on two processes")
    if first := first_past_rounding(trace, two.traces, ["score"]):
        return _broken(EVALUATION, first, reference, causes.why_scores_differ(first))
    return Verdict(EVALUATION, "holds")


def _failed(promise: str, other: Launch) -> Verdict | None:
    finding = f"the launch failed. {other.failure}"
    return Verdict(promise, "BROKEN", finding) if other.failure else None


def _broken(promise: str, first: Difference, reference: Launch, cause: str) -> Verdict:
    return Verdict(promise, "BROKEN", causes.describe(first, reference.traces[0]), cause)
