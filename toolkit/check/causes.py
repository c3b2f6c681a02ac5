"""A difference in words: where it is, and what most likely caused it."""

from toolkit.check.differences import CLUES, Difference, first_difference_past_rounding
from toolkit.check.trace import Trace

WHY_PLAIN_DIFFERS = "an optimisation, or a branch on `config.plain`, computes something else"
_NOUNS = {"sample": "the samples'", "batch": "the batch's"}
_BY_RANK = "a draw that depends on the rank, or a generator that each process keeps"
_FROM_POSITION = "Draw from `draw.rng` in a transform, or from `rng_for(seed, clock.step)`"


def describe(difference: Difference, reference: Trace) -> str:
    """Describe a difference, as in "step 4: the gradient `model.0.weight` differs by 12%"."""
    key, expected, found = difference.key, difference.expected, difference.found
    step = reference.steps.get((key.run, key.tick), key.tick)
    place = f"step {step}" if key.tick else "before the first step"
    if len({run for run, _ in reference.steps}) > 1:
        place += f" of {key.run}"
    if difference.rank:
        place += f", on process {difference.rank}"
    subject = f"{_NOUNS.get(key.kind, f'the {key.kind}')} {f'`{key.name}`' * bool(key.name)}"
    if not key.name and key.kind in _NOUNS:
        subject = "the batch"
    if not (expected and found):
        how = "is missing" if expected else "is new"
    elif expected.sketch.size == found.sketch.size == 1:
        how = f"is {found.sketch[0]:.7g}, not {expected.sketch[0]:.7g}"
    elif distance := difference.distance:
        how = f"differs by {100 * distance:.3g}%"
    else:
        how = "differs"
    return f"{place}: {subject.strip()} {how}"


def why_not_repeated(difference: Difference) -> str:
    key = difference.key
    unseeded = "an unseeded generator, the time, or the order of a set"
    if not key.tick:
        return "the weights are drawn before `Run` seeds the generators. Build them inside it"
    if key.kind == "sample":
        return f"the data or its transform uses {unseeded}. Draw from `draw.rng`"
    where = {"batch": "the collator", "score": "evaluation"}.get(key.kind, "the step")
    return f"{where} uses {unseeded}"


def why_not_resumed(difference: Difference, process_count: int) -> str:
    if process_count > 1:
        return "each process keeps state of its own, which is not restored. Use `PerProcess`"
    if difference.key.kind in ("sample", "batch"):
        return "the data, its transform or the collator keeps a generator or other state"
    if difference.key.kind == "learning rate":
        return "the LR scheduler is left out of `run.prepare` and `run.resume`"
    return "state is left out of `run.resume`, or changes after `run.save_if_due()`"


def why_processes_differ(difference: Difference, reference: Trace, others: list[Trace]) -> str:
    key = difference.key
    if key.kind != "gradient":
        return {
            "sample": f"the data or its transform has {_BY_RANK}. Use `draw.rng`",
            "clock": "the clock ticks by one process's count",
            "learning rate": "the schedule depends on the number of processes",
        }.get(key.kind, "a buffer or a weight is updated from one process's samples alone")
    if (
        len({summary and summary.checksum for summary in (t.summaries.get(key) for t in others)})
        > 1
    ):
        return (
            "the processes do not share this gradient. Pass the network through `run.prepare`, "
            "and call what that returns"
        )
    earlier = first_difference_past_rounding(reference, others, CLUES)
    # Shapes that differ, as padding makes them, say nothing of the values.
    if earlier and earlier.key[:2] == key[:2] and earlier.distance is not None:
        network = earlier.key.name.partition(".")[0]
        return {
            "batch sum": f"the collator has {_BY_RANK}",
            "input": (
                f"the input of `{network}` differs already. Between the loader and "
                f"the network is {_BY_RANK}, or samples are mixed. {_FROM_POSITION}"
            ),
            "output": (
                f"the output of `{network}` differs already. Inside it is "
                f"{_BY_RANK}, or a statistic of one process's samples"
            ),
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
