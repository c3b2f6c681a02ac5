"""A difference in words: where it is, and what most likely caused it."""

from toolkit.check.differences import CLUES, Difference, first_past_rounding
from toolkit.check.trace import NO_RUN, Trace

WHY_PLAIN_DIFFERS = "an optimisation, or a branch on `config.plain`, computes something else"
WHY_RUN_RESTARTS = "the loop never calls `run.save_if_due()`, or each launch has another run folder"
WHY_SCRIPT_RESTARTS = 'it does not load its weights. If flags do that, add --resume_with "FLAGS"'
_NOUNS = {"sample": "the samples'", "batch": "the batch's"}
_BY_RANK = "a draw that depends on the rank, or a generator that each process keeps"
_TWICE = "a step is done twice: the count that is saved, or resumed from, is too low"
_UNSEEDED = "an unseeded generator, the time, or the order of a set"


def describe(difference: Difference, reference: Trace) -> str:
    """Describe a difference, as in "step 4: the gradient `model.0.weight` differs by 12%"."""
    key, expected, found = difference.key, difference.expected, difference.found
    word = "update" if key.run == NO_RUN else "step"
    step = reference.steps.get((key.run, key.tick), key.tick)
    place = f"{word} {step}" if key.tick else "before the first step"
    if len({run for run, _ in reference.steps}) > 1:
        place += f" of {key.run}"
    if difference.rank:
        place += f", on process {difference.rank}"
    name, subject = (expected and expected.label) or key.name, f"the {key.kind}"
    if name:
        subject = f"{_NOUNS.get(key.kind, subject)} `{name}`"
    if not (expected and found):
        how = "is missing" if expected else "is new"
    elif expected.sketch.size == found.sketch.size == 1:
        how = f"is {found.sketch[0]:.7g}, not {expected.sketch[0]:.7g}"
    else:
        distance = difference.distance
        how = f"differs by {100 * distance:.3g}%" if distance else "differs"
    return f"{place}: {subject} {how}"


def why_not_repeated(difference: Difference, reference: Trace, other: Trace) -> str:
    key = difference.key
    if not key.tick:
        return "the weights are drawn before `Run` seeds the generators. Build them inside it"
    if key.kind == "sample":
        return f"the data or its transform uses {_UNSEEDED}. Draw from `draw.rng`"
    if key.kind == "gradient" and (generators := _changed_generators(key.tick, reference, other)):
        return f"a random generator is not seeded: {generators}"
    places = {"batch": "the collator", "score": "evaluation", "starting weight": "initialisation"}
    return f"{places.get(key.kind, 'the step')} uses {_UNSEEDED}"


def why_not_resumed(difference: Difference, reference: Trace, others: list[Trace]) -> str:
    if difference.key.run == NO_RUN:
        return _what_is_lost(difference, reference, others[0])
    if len(others) > 1:
        return "each process keeps state of its own, which is not restored. Use `PerProcess`"
    if difference.key.kind in ("sample", "batch"):
        return "the data, its transform or the collator keeps a generator or other state"
    if difference.key.kind == "learning rate":
        return "the LR scheduler is left out of `run.prepare` and `run.resume`"
    return "state is left out of `run.resume`, or changes after `run.save_if_due()`"


def _what_is_lost(difference: Difference, reference: Trace, other: Trace) -> str:
    """Find what a script without a `Run` fails to restore. An update's values show it in turn."""
    tick, kind, batches = difference.key.tick, difference.key.kind, reference.rows
    if tick not in batches or tick not in other.rows:
        return _TWICE if difference.found else "steps are skipped: the count resumes too high"
    rows, generators = other.rows[tick], _changed_generators(tick, reference, other)
    if kind == "starting weight":
        return "the weights are not all restored, or change after the save"
    if batches[tick] != rows == batches.get(tick - 1):
        return _TWICE
    is_reordered = set(rows) <= set().union(*batches.values())
    if rows != batches[tick] and (is_reordered or not generators):
        what = "order" if is_reordered else "order or augmentation"
        return f"the data's {what}: its place in the epoch, or its generator, is not restored"
    if kind == "gradient" and generators:
        effect = ". The data's order or augmentation differs" * (rows != batches[tick])
        return f"a random generator is not restored: {generators}{effect}"
    return {
        "learning rate": "the scheduler is not restored, or steps after the save",
        "gradient": "a counter, a buffer, a summed gradient or a private generator is not restored",
        "weight": "the optimiser's state is not restored",
    }.get(kind, "it is not restored. It may be an average of the weights, or a buffer")


def _changed_generators(tick: int, reference: Trace, other: Trace) -> str:
    """Name the global generators that an update draws from, and that differ after it."""
    changed = reference.generators.get(tick, set()) - other.generators.get(tick, set())
    return " and ".join(name for name, _ in sorted(changed))


def why_processes_differ(difference: Difference, reference: Trace, others: list[Trace]) -> str:
    key = difference.key
    if key.kind != "gradient":
        return {
            "sample": f"the data or its transform has {_BY_RANK}. Use `draw.rng`",
            "clock": "the clock ticks by one process's count",
            "learning rate": "the schedule depends on the number of processes",
        }.get(key.kind, "a buffer or a weight is updated from one process's samples alone")
    summaries = [trace.summaries.get(key) for trace in others]
    if len({summary and summary.checksum for summary in summaries}) > 1:
        return "the processes do not share this gradient. Call what `run.prepare` returns"
    earlier = first_past_rounding(reference, others, CLUES)
    # Shapes that differ, as padding makes them, say nothing of the values.
    if earlier and earlier.key[:2] == key[:2] and earlier.distance is not None:
        start = f"the {earlier.key.kind} of `{earlier.key.name.partition('.')[0]}` differs already."
        return {
            "batch sum": f"the collator has {_BY_RANK}",
            "input": f"{start} Samples are mixed, or there is {_BY_RANK}. Use `rng_for`",
            "output": f"{start} Inside is {_BY_RANK}, or a statistic of one process's samples",
        }[earlier.key.kind]
    return (
        "the loss is not a mean over samples: it is a sum, is divided by one process's count (use "
        f"`global_denominator`), counts padding, or compares samples. Or it uses {_BY_RANK}"
    )


def why_scores_differ(difference: Difference) -> str:
    if difference.key.name.endswith("num_tasks_evaled"):
        return "samples are left out or counted twice. Take them from `run.evaluation_batches`"
    return (
        "each process scores only its share, or their means are averaged, or evaluation draws at "
        "random. Merge one record a sample with `Evaluation.gather`, inside `evaluating(model)`"
    )
