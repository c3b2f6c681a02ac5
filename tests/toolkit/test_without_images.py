import subprocess
import sys

import pytest

from tests.harness import ROOT, results

_WITHOUT_THEM = """
import runpy, sys
libraries = "PIL av cv2 imagecodecs matplotlib pillow_heif skimage tifffile timm torchvision"
sys.modules.update(dict.fromkeys(libraries.split()))
sys.argv = ["regression", *"--path run --steps 3 --workers 1".split()]
runpy.run_module("examples.regression", run_name="__main__")
"""


@pytest.mark.slow
def test_a_loop_without_images_runs_with_no_image_or_video_library(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-c", _WITHOUT_THEM], check=True)
    assert results("run")[0]["num_tasks_evaled"] == 11
