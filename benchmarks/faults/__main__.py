"""What `steadyloop check` says of planted faults: `python -m benchmarks.faults [SCRIPT ...]`."""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLAGS = {
    "with_torch": "",
    "with_accelerate": "--out {dir} --resume_with '--resume {dir}/step_*'",
    "with_lightning": "--resume_with '--resume lightning_logs/*/checkpoints/*.ckpt'",
    "with_trainer": "--out {dir} --resume_with --resume",
    "with_run": "",
}
FAULTS = {
    "with_torch": ["optimizer", "scheduler", "numpy", "step_twice", "ema"],
    "with_accelerate": ["scheduler", "no_skip", "never_loads", "unseeded"],
    "with_lightning": ["generator", "counter", "weights_only", "stock"],
    "with_trainer": ["ignore_data_skip", "save_only_model", "collator"],
    "with_run": ["scale"],
}


def arguments(script: str, fault: str) -> list[str]:
    """Return what follows `steadyloop check`."""
    return [
        str(Path(__file__).with_name(f"{script}.py")),
        "--fault",
        fault,
        *shlex.split(FLAGS[script]),
    ]


def main(folder: str) -> None:
    for script in sys.argv[1:] or FAULTS:
        for fault in ("none", *FAULTS[script]):
            command = [sys.executable, "-m", "recipes.cli", "check", *arguments(script, fault)]
            started = time.monotonic()
            ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            print(
                f"{script}, {fault}: status {ended.returncode}, {time.monotonic() - started:.0f} s"
            )
            details = [line for line in ended.stdout.splitlines() if line.startswith(" ")]
            print(
                *(line for line in details if "needs a" not in line),
                ended.stderr,
                sep="\n",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
