"""The notebooks, and interrupting a cell, in a real Jupyter kernel."""

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from tests.harness import ROOT, metrics, results
from toolkit import newest_checkpoint
from toolkit.checkpoint.discovery import step_of
from toolkit.distributed.launching import free_port

INTERRUPTED = """
import os, signal, threading, time
def interrupt():
    while not list(config.folder.glob("checkpoints/step-*")):
        time.sleep(0.1)
    os.killpg(0, signal.SIGINT)  # As Jupyter does.
config = load_config(Config, path="{path}", steps=10**6, save_every=20)
threading.Thread(target=interrupt).start()
"""


@pytest.fixture(autouse=True)
def kernel_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # With which a fork could hang.


def execute(name, *failing_cells):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    tags = {"tags": ["raises-exception"]}
    notebook.cells += [new_code_cell(source, metadata=tags) for source in failing_cells]
    return [
        cell.get("outputs", []) for cell in NotebookClient(notebook, timeout=240).execute().cells
    ]


def text(outputs):
    return "".join(one.get("text") or "".join(one.get("traceback", "")) for one in outputs)


@pytest.mark.slow
def test_the_inpainter_trains_alike_on_one_process_and_then_two():
    outputs = [output for cell in execute("inpainting") for output in cell]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert text(outputs).count("100%|") >= 2
    assert "2 workers on these devices: cpu, cpu" in text(outputs)
    one, two = (metrics(f"runs/notebook/{name}") for name in ("one", "two"))
    assert [row["train/gen_l1"] for row in two] == pytest.approx(
        [row["train/gen_l1"] for row in one], rel=0.02
    )


@pytest.mark.slow
def test_your_own_recipe_goes_on_and_an_interrupt_saves():
    launched = "from accelerate import notebook_launcher\n" + INTERRUPTED.format(path="two")
    launch = "notebook_launcher(train, (config,), 2, use_port=os.environ['MASTER_PORT'])"
    *cells, alone, shared, again, mistaken = execute(
        "your_own_recipe",
        INTERRUPTED.format(path="one") + "train(config)",
        launched + launch,
        "config.max_hours = 1e-9\n" + launch,
        "load_config(Config, widht=3)",
    )
    assert "resuming at step 50" in "".join(map(text, cells))
    assert results("runs/spirals/demo")[-1]["accuracy"] > 0.95
    one, two = (step_of(newest_checkpoint(path)) for path in ("one", "two"))
    assert f"SIGINT: saved step {one}" in text(alone)
    assert f"SIGINT: saved step {two - 1}" in text(shared)
    assert f"max_hours: saved step {two}" in text(again)
    assert text(alone).endswith("Run the cell again to go on.")
    assert text(mistaken) == "error: unknown setting widht; did you mean width?"
