"""Dividing samples into training, validation and test parts, by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from toolkit import files
from toolkit.errors import UserError, require

Part = Literal["train", "val", "test"]
# These are the words by which the Hub assigns a file to a split.
PART_BY_WORD: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FOLDER_ENDING = re.compile(r"[-_ ]?(\d+|set|data|images)$")


def part_of(folder: str) -> Part | None:
    """Return the part that a word of the path `folder` names, as `Val` and `train2017` do."""
    words = (_FOLDER_ENDING.sub("", word) for word in folder.lower().split("/"))
    return next((PART_BY_WORD[word] for word in words if word in PART_BY_WORD), None)


def parts_by_folder(names: Sequence[str]) -> dict[Part, Sequence[int]]:
    """Return the indices of the samples in each split folder, such as `val/` or `cats/train2017/`.

    A class may be called "train" or "test" too. So such folders count only if there is both a
    training one and another, or if they are half of the top folders. The rest is for training.

    Args:
        names: The samples' relative paths. The last word of each is never a split.
    """
    parts = {folder: part_of(folder) for folder in {name.rpartition("/")[0] for name in names}}
    tops = {folder.partition("/")[0] for folder in parts}
    are_most = 2 * sum(part_of(top) is not None for top in tops) >= len(tops)
    if not ({"val", "test"} & {*parts.values()} and ("train" in parts.values() or are_most)):
        return {"train": range(len(names))}
    members: dict[Part, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        members[parts[name.rpartition("/")[0]] or "train"].append(index)
    return dict(members)


def groups_of(names: Sequence[str], group_by: str) -> list[str | None]:
    """Return what the pattern's groups, or else all of it, match in each name.

    A split folder that holds them all is no part of a name, so `train/a` and `val/a` match alike.
    """
    top = os.path.commonprefix(list(names)).partition("/")  # noqa: RUF071
    names = [name.partition("/")[2] for name in names] if top[1] and part_of(top[0]) else names
    try:
        matches = map(re.compile(group_by).search, names)
    except re.error as error:
        raise UserError(f"--group_by {group_by} is not a regular expression: {error}") from None
    return [match and ("/".join(filter(None, match.groups())) or match[0]) for match in matches]


def require_groups(names: Sequence[str], group_by: str) -> list[str]:
    """Return `groups_of` the names, and refuse a name that has none."""
    groups = groups_of(names, group_by)
    if unmatched := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise UserError(
            f"--group_by {group_by} must match every name, but misses "
            + files.count_and_name(unmatched)
        )
    return list(filter(None, groups))


def hold_out_groups(
    names: Sequence[str],
    group_by: str | None,
    share: float,
    most: int,
    choose: Callable[[int], Sequence[int]] | None = None,
) -> tuple[list[int], list[int]]:
    """Split indices into (training, validation) by each group's hash, whatever the seed or order.

    Args:
        names: The samples' names. Equal ones stay together.
        group_by: A regular expression. Names with the same match stay together.
        share: The share of the groups to validate on; at least one.
        most: About the most samples to validate on, in groups by `group_by`, or else names.
        choose: Picks the groups instead, as indices, given their number.
    """
    groups = require_groups(names, group_by) if group_by else names
    distinct = list(dict.fromkeys(groups))
    if group_by:
        require(len(distinct) > 1, f"--group_by {group_by} gives only one group, {distinct[0]}")
        most = max(most * len(distinct) // len(set(names)), 1)
    chosen = choose(len(distinct)) if choose else files.hold_out(distinct, share, most)[1]
    held = {distinct[index] for index in chosen}
    training = [index for index, group in enumerate(groups) if group not in held]
    return training, [index for index, group in enumerate(groups) if group in held]
