"""A real server, in this process, and a real browser."""

import os
import shutil
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from recipes.serve.page import Page
from recipes.serve.server import serving
from tests.harness import ROOT
from toolkit.distributed.launching import free_port

RECIPES = {"inpainting": "zits", "tracking": "tracker", "volumes": "segmenter", "rl": "policy"}
_SECONDS = 90


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("there is no browser: install chromium")
    expect.set_options(timeout=1000 * _SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Return a tab of a domain's page. It may ask no other address for anything."""
    port, faults = free_port(), []
    url = f"http://127.0.0.1:{port}"

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    def start(domain):
        # A relative path, which the command shown must not depend on.
        model = os.path.relpath(ROOT / "tests/formats/0.1.0" / RECIPES[domain] / "export")
        blocks = stack.enter_context(serving(model, domain, "127.0.0.1", port))
        context = browser.new_context(base_url=url, viewport={"width": 1280, "height": 1000})
        stack.enter_context(context).set_default_timeout(1000 * _SECONDS)
        context.route(lambda address: address.startswith("http") and url not in address, refuse)
        context.on("weberror", lambda error: faults.append(error.error))
        tab = context.new_page()
        tab.goto("/")
        tab.stop_server = blocks.close
        return tab

    with mock.patch.dict(os.environ), ExitStack() as stack:
        yield start
    assert not faults


@pytest.fixture
def gate(monkeypatch):
    """While this event is clear, a job waits before it runs, as a long one would."""
    event, start = threading.Event(), Page.start

    def start_behind_gate(page, tab):
        page._worker.submit(event.wait, _SECONDS)
        start(page, tab)

    monkeypatch.setattr(Page, "start", start_behind_gate)
    event.set()
    yield event
    event.set()
