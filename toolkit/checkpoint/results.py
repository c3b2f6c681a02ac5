"""A run's `results.json`: a list with one object for each test."""

import itertools
import json
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint import migrations
from toolkit.checkpoint.storage import weights_id
from toolkit.console import logger
from toolkit.errors import UserError, require

RESULTS = "results.json"


def read_results(folder: Path) -> list[dict[str, Any]]:
    """Return the tests recorded in the run folder `folder`, oldest first."""
    path = folder / RESULTS
    results = files.read_json(path) if path.is_file() else []
    is_whole = isinstance(results, list) and all(isinstance(row, dict) for row in results)
    require(is_whole, f"{path} is not a list of results")
    return list(map(migrations.result, results))


def set_aside_if_damaged(folder: Path) -> None:
    """Give an unreadable file another name, so that it is kept and cannot fail a test later."""
    try:
        read_results(folder)
    except UserError as damage:
        places = (folder / f"results-damaged-{number}.json" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        logger.warning(f"{damage}; moved it to {(folder / RESULTS).rename(place)}")


def add_result(folder: Path, result: dict[str, Any]) -> None:
    """Append a result.

    Earlier ones are copied as bytes, since parsing them each time would be quadratic.
    """
    path = folder / RESULTS
    if path.is_file() and not path.read_bytes().rstrip().endswith(b"]"):
        set_aside_if_damaged(folder)
    earlier = path.read_bytes().rstrip()[:-1].rstrip() if path.is_file() else b"["
    separator = b"" if earlier.endswith(b"[") else b","
    with files.atomic(path) as partial, partial.open("wb") as file:
        file.writelines([earlier, separator, json.dumps([result], indent=1)[1:].encode(), b"\n"])


def has_final_result(folder: Path, checkpoint: Path, conditions: str) -> bool:
    """Tell whether the test that ends training has been run on these weights, in this way."""
    wanted = {"after_training": True, "weights": weights_id(checkpoint), "conditions": conditions}
    return any(row.items() >= wanted.items() for row in read_results(folder))
