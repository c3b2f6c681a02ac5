"""A real server and a real browser."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import ROOT
from toolkit.distributed.launching import free_port

MODELS = ROOT / "tests/formats/0.1.0"
_SECONDS = 180
# The paint canvas redraws itself at every frame, which in software would take both cores.
_FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 300);
window.cancelAnimationFrame = clearTimeout;
"""


@pytest.fixture
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("there is no browser: install chromium")
    expect.set_options(timeout=1000 * _SECONDS)
    with sync_playwright() as playwright:
        # The paint canvas needs WebGL, which a machine without a GPU draws in software.
        flags = ["--enable-unsafe-swiftshader", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def serving(browser):
    """`with serving(recipe) as open_tab`. No tab may ask any other address for anything."""

    @contextmanager
    def start(recipe):
        port = free_port()
        url, elsewhere = f"http://127.0.0.1:{port}", []
        command = ["-m", "recipes.cli", "serve", MODELS / recipe / "export", "--port", str(port)]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        server = subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment
        )

        def refuse(route):
            elsewhere.append(route.request.url)
            route.abort()

        def open_tab():
            tab = browser.new_context(
                base_url=url, viewport={"width": 1280, "height": 900}
            ).new_page()
            tab.set_default_timeout(1000 * _SECONDS)
            tab.route(lambda address: address.startswith("http") and url not in address, refuse)
            tab.add_init_script(_FEW_FRAMES)
            tab.goto("/")
            return tab

        try:
            assert any(url in line for line in server.stdout)
            yield open_tab
        finally:
            for context in browser.contexts:
                context.close()
            server.send_signal(signal.SIGTERM)
            server.communicate(timeout=_SECONDS)
        assert (elsewhere, server.returncode) == ([], 0)

    return start
