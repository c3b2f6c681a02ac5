"""CPU time for large and oversized inputs: `python -m benchmarks.input_limits`."""

import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from toolkit import RunConfig, UserError, split_data
from toolkit.checkpoint.results import add_result
from toolkit.config import read_yaml
from toolkit.data import open_photo_parts


def report(name: str, work: Callable[[], object]) -> None:
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with suppress(UserError):
        work()
    seconds = time.process_time() - start
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
    print(f"{name}: {seconds:.2f} s, and {grown:.0f} MiB more at the peak")


def write_list(folder: Path) -> Path:
    """A million names that exist: a thousand links to a folder of a thousand empty files."""
    (folder / "images").mkdir()
    with (folder / "list.txt").open("w") as file:
        for outer in range(1000):
            (folder / "images" / f"IMG_{outer:08d}.jpg").touch()
            (folder / f"album-{outer:04d}").symlink_to("images")
            file.writelines(f"album-{outer:04d}/IMG_{inner:08d}.jpg\n" for inner in range(1000))
    return folder / "list.txt"


def main(folder: Path) -> None:
    listed = str(write_list(folder))
    config, opener = RunConfig(data=listed), partial(open_photo_parts, cache=folder)
    report("list and split a million photos", lambda: split_data(config, opener, 0.05).fingerprints)

    result = {"tasks": [{"name": f"{number}.jpg", "psnr": number / 7} for number in range(500)]}
    for count in (8, 80):
        run = folder / f"run-{count}"
        report(
            f"record {count} tests of 500 samples",
            lambda run=run, count=count: [add_result(run, result) for _ in range(count)],
        )

    aliases = (f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
    texts = {
        "nested aliases": "a0: &a0 [x]\n" + "".join(aliases),
        "90,000 keys": "".join(f"k{number}: 1\n" for number in range(90_000)),
        "deep brackets": "a: " + "[" * 500_000,
    }
    for name, text in texts.items():
        (folder / "config.yml").write_text(text)
        report(f"refuse YAML of {name}", lambda: read_yaml(folder / "config.yml"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
