"""Starting the server: local, offline, and able to hand out only what is in its own folder."""

import importlib
import os
import signal
import socket
import tempfile
from importlib.util import find_spec
from pathlib import Path

from toolkit import UserError, logger, require

MAX_UPLOAD_MIB = 1024
# Gradio's own refusal of a large file would show its name as HTML, so this one comes first.
_REFUSE_LARGE_FILES = f"""<script>
for (const kind of ["change", "drop"]) document.addEventListener(kind, (event) => {{
  const file = (event.dataTransfer ?? event.target).files?.[0];
  if (!(file?.size > {MAX_UPLOAD_MIB << 20})) return;
  event.preventDefault();
  event.stopPropagation();
  const message = document.querySelector("#message textarea");
  message.value = `Error: ${{file.name}} is over the limit of {MAX_UPLOAD_MIB:,} MiB`;
  message.dispatchEvent(new Event("input"));
}}, true);
</script>"""


def serve(model: str, domain: str, host: str, port: int | None, **options: str) -> None:
    """Serve a model's page until Ctrl-C, and then remove all uploads and results.

    Args:
        model: As the user typed it.
        domain: The package that handles it, such as "inpainting".
        host: The address to listen on.
        port: By default, the first free one from 7860.
        **options: For the domain's `build`.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="steadyloop-") as folder:
        # Gradio serves the files in this folder. Its other settings could widen that.
        for name in [name for name in os.environ if name.startswith("GRADIO_")]:
            del os.environ[name]
        os.environ.update(GRADIO_TEMP_DIR=folder, GRADIO_ANALYTICS_ENABLED="False")
        import gradio as gr

        from recipes.serve.page import Page

        with gr.Blocks(title="Steadyloop") as blocks:
            page = Page(blocks, model, Path(folder))
            importlib.import_module(f"recipes.serve.{domain}").build(page, **options)
        _, url, _ = blocks.launch(
            server_name=host,
            server_port=port,
            share=False,
            ssr_mode=False,
            enable_monitoring=False,
            footer_links=[],
            max_file_size=MAX_UPLOAD_MIB << 20,
            head=_REFUSE_LARGE_FILES,
            # The default theme's fonts may come from the web.
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            prevent_thread_lock=True,
            quiet=True,
        )
        logger.info(f"open {url} in a browser. Ctrl-C stops the server")
        blocks.block_thread()


def check(host: str, port: int | None) -> None:
    """Refuse a missing extra, or an address that cannot be used, before the model is loaded."""
    require(find_spec("gradio"), "serving needs the `serve` extra: pip install '.[serve]'")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port or 0), family=family).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
