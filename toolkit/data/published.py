"""Datasets as they are published, on the Hub or in a local clone: their configs and splits."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from toolkit import files
from toolkit.config.yaml_text import parse_yaml
from toolkit.console import logger
from toolkit.data.archives import table_of_tars
from toolkit.data.images import IMAGE_SUFFIXES
from toolkit.data.parts import PART_BY_WORD, parts_by_folder
from toolkit.errors import (
    UserError,
    file_problems_as_user_errors,
    require,
    require_no_dangling_link,
)

# A split may hold a colon itself, as in `train[:100]`.
_SOURCE = re.compile(r"([^:]+):(?:([\w.-]+):)?(.*)", re.DOTALL)
_CARD = "README.md"


@dataclass(frozen=True)
class Source:
    """A dataset's `NAME[[:CONFIG]:SPLIT]`, where the name is a path or a Hub id."""

    text: str
    name: str
    config: str | None = None
    split: str | None = None


def parse_source(text: str) -> Source:
    """Split a dataset's name into its parts.

    A path that exists is taken whole, whatever colons it has.
    """
    match = _SOURCE.fullmatch(text)
    if not match or os.path.lexists(files.user_path(text)):
        return Source(text, text)
    return Source(text, match[1], match[2], match[3] or None)


# On the Hub


@contextmanager
def _naming_hub_failures(source: Source) -> Iterator[None]:
    try:
        with file_problems_as_user_errors():
            yield
    except UserError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        cause = " ".join(str(error).partition("Example of usage")[0].split())[:300]
        advice = f". Write {source.name}:CONFIG:SPLIT" if "config" in cause.lower() else ""
        raise UserError(
            f"{source.text} is not on this disk, and the Hub did not give it: {cause}{advice}"
        ) from None


def _whole_builder(source: Source, cache_dir: Path | None) -> tuple[Any, list[str]]:
    require_no_dangling_link(files.user_path(source.name))
    require(files.is_hub_id(source.name), f"{source.text} does not exist")
    with _naming_hub_failures(source):
        builder = datasets.load_dataset_builder(
            source.name, source.config, cache_dir=cache_dir and str(cache_dir)
        )
    # There are no `data_files` when reading from the cache offline.
    return builder, list(map(str, builder.config.data_files or builder.info.splits or ()))


def hub_splits(source: Source, cache: Path) -> list[str]:
    """List a dataset's splits. They are kept under `cache`, so that it opens offline as before."""
    folder = cache / "datasets" / files.digest([source.text])
    if not (folder / "splits.json").is_file():
        files.write_json(folder / "splits.json", _whole_builder(source, folder)[1])
    return files.read_json(folder / "splits.json")


def hub_builder(source: Source, cache_dir: Path | None = None) -> tuple[Any, str]:
    """Return a builder that knows only the wanted split's files, and the name of that split."""
    builder, splits = _whole_builder(source, cache_dir)
    split = source.split or _default_split(splits)
    # It may be an expression, such as `train[:10%]+test`.
    wanted = [name for name in splits if split == "all" or name in re.findall(r"[\w.]+", split)]
    if not wanted:
        raise _no_such_split(source, splits, list(builder.builder_configs))
    if available := builder.config.data_files:
        builder.config.data_files = type(available)({name: available[name] for name in wanted})
    return builder, split


def hub_tars(builder: Any, split: str) -> list[str]:
    """Return the addresses of the split's shards, if the dataset is a WebDataset."""
    shards = builder.config.data_files.get(split, []) if builder.name == "webdataset" else []
    return [shard for shard in shards if shard.lower().endswith(".tar")]


def load_from_hub(source: Source, cache: Path) -> datasets.Dataset:
    """Download one split, and prepare it under `cache`."""
    # A folder for each source, since the library takes a prepared dataset to have all its splits.
    folder = cache / "datasets" / files.digest([source.text])
    if (from_tars := folder / "images.arrow").is_file():
        return table_of_tars([], from_tars)
    builder, split = hub_builder(source, folder)
    with _naming_hub_failures(source):
        if tars := hub_tars(builder, split):
            return table_of_tars(tars, from_tars)
        builder.download_and_prepare(verification_mode="no_checks")
        return builder.as_dataset(split)


# In a local folder. `datasets` takes a folder's path for a glob, and so finds nothing in one
# named `set [2024]`. That is why the card and the splits are read here.


def _card(folder: Path) -> dict[str, Any] | None:
    """Return the YAML at the top of the dataset card, if there is one."""
    path = folder / _CARD
    text = path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    front = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    values = parse_yaml(front[1], str(path)) if front else None
    return values if isinstance(values, dict) else None


def is_clone(folder: Path) -> bool:
    """Tell whether `folder` is a copy of a Hub dataset, and not just a tree of files."""
    attributes = folder / ".gitattributes"
    # The Hub starts every dataset with this line.
    is_from_hub = attributes.is_file() and b"*.parquet filter=lfs" in attributes.read_bytes()
    return is_from_hub or _card(folder) is not None


def files_by_split(source: Source, folder: Path, names: list[str]) -> dict[str, list[str]]:
    """Group `names`, the data files in `folder`, by split. Those of none have the empty name."""
    try:
        splits = _splits_of_config(_choose_config(source, _configs(folder)), names)
    except (AttributeError, LookupError, TypeError):
        raise UserError(f"the `configs:` in {folder / _CARD} are not in the Hub's form") from None
    require(any(splits.values()), f"none of the files that {folder / _CARD} names is in {folder}")
    return splits


def _configs(folder: Path) -> dict[str, Any]:
    listed = (_card(folder) or {}).get("configs") or []
    return {config.get("config_name", "default"): config for config in listed}


def files_of_split(source: Source, folder: Path, names: list[str]) -> list[str]:
    """Select the wanted split among `names`, the data files in `folder`."""
    splits = files_by_split(source, folder, names)
    named = [split for split in splits if split]
    if not source.split and len(named) <= 1:
        return sorted(name for members in splits.values() for name in members)
    split = source.split or _default_split(named)
    if split not in splits and (part := PART_BY_WORD.get(split.lower())):
        split = next((name for name in named if PART_BY_WORD.get(name) == part), split)
    chosen = splits.get(split) or (splits.get("", []) if split == "train" and not named else [])
    if not chosen:
        raise _no_such_split(source, named, list(_configs(folder)))
    if not source.split:
        others = [name for other, members in splits.items() if other != split for name in members]
        logger.info(
            f"{source.name}: using the split {split}; name another as {source.name}:SPLIT. "
            f"Left out: {files.count_and_name(others)}"
        )
    return chosen


def _choose_config(source: Source, configs: dict[str, Any]) -> dict[str, Any]:
    marked = [name for name in configs if str(configs[name].get("default")).lower() == "true"]
    name = source.config or next(iter(marked or (configs if len(configs) == 1 else ())), "default")
    require(
        name in configs or (not configs and name == "default"),
        f"{source.name} has the configs {', '.join(configs) or 'default'}; "
        f"write {source.name}:CONFIG:SPLIT",
    )
    return configs.get(name, {})


def _splits_of_config(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    """Group files by split. Those of no split come under the empty name."""
    prefix = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    names = [name for name in names if name.startswith(prefix)]
    splits: dict[str, list[str]] = defaultdict(list)
    for entry in _as_list(config.get("data_files")):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        # In fnmatch `*` crosses folders already.
        patterns = [prefix + path.replace("**/", "*") for path in _as_list(entry["path"])]
        splits[entry["split"]] += (
            name for name in names if any(fnmatch.fnmatchcase(name, glob) for glob in patterns)
        )
    if not splits and names and names[0].lower().endswith(IMAGE_SUFFIXES):
        # A photo's own name says what it shows, as "train station.jpg" does.
        parts = parts_by_folder(names).items()
        return {part: [names[index] for index in indices] for part, indices in parts}
    for name in [] if splits else names:
        splits[_split_by_name(name.removeprefix(prefix))].append(name)
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _split_by_name(name: str) -> str:
    if sharded := re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name):
        return sharded[1]
    words = re.findall(r"[a-z]+", name.lower())
    return next((PART_BY_WORD[word] for word in words if word in PART_BY_WORD), "")


def _default_split(splits: list[str]) -> str:
    return splits[0] if len(splits) == 1 else "train"


def _no_such_split(source: Source, splits: list[str], configs: list[str]) -> UserError:
    choice = f"its splits are {', '.join(splits)}" if splits else "it has no splits"
    if len(configs) > 1:
        choice += f", and its configs are {', '.join(configs)}: write {source.name}:CONFIG:SPLIT"
    return UserError(f"{source.name} has no files of a split {source.split or 'train'}; {choice}")
