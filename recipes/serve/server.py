"""The web server. It is local and offline, and hands out only what is in its own folder."""

import os
import pkgutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toolkit import UserError, logger, require


def serve(model: str, domain: str, host: str, port: int | None, **options: str) -> None:
    """Serve a model's page until Ctrl-C, and then remove all uploads and results.

    Args:
        model: The model's name, as the user typed it.
        domain: The package that handles it, such as "inpainting".
        host: The address to listen on.
        port: The port. The default is the first free one from 7860.
        **options: The command line's flags for that domain.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving(model, domain, host, port, **options) as blocks, suppress(KeyboardInterrupt):
        logger.info(f"open {blocks.local_url} in a browser. Ctrl-C stops the server")
        blocks.block_thread()


@contextmanager
def serving(model: str, domain: str, host: str, port: int | None, **options: str) -> Iterator[Any]:
    """Run the server in the background, and yield its `gr.Blocks`."""
    with tempfile.TemporaryDirectory(prefix="steadyloop-") as folder:
        # Gradio serves the files in this folder. Its other settings could widen that.
        for name in [name for name in os.environ if name.startswith("GRADIO_")]:
            del os.environ[name]
        os.environ.update(GRADIO_TEMP_DIR=folder, GRADIO_ANALYTICS_ENABLED="False")
        import gradio as gr

        from recipes.serve.widgets import MAX_UPLOAD_MIB, PAGE_CSS

        page_class = pkgutil.resolve_name(f"recipes.serve.{domain}:PAGE")
        with gr.Blocks(title="Steadyloop") as blocks:
            page = page_class(model, Path(folder), **options)
            page.connect(blocks)
        with ExitStack() as stack:
            stack.callback(page.close)
            stack.callback(blocks.close, verbose=False)
            blocks.launch(
                server_name=host,
                server_port=port,
                share=False,
                ssr_mode=False,
                enable_monitoring=False,
                footer_links=[],
                max_file_size=MAX_UPLOAD_MIB << 20,
                css=PAGE_CSS,
                # The default theme's fonts may come from the web.
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                prevent_thread_lock=True,
                quiet=True,
            )
            yield blocks


def check(host: str, port: int | None) -> None:
    """Refuse a missing extra, or an address that cannot be used, before the model is loaded."""
    require(find_spec("gradio"), "serving needs the `serve` extra: pip install '.[serve]'")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port or 0), family=family).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
