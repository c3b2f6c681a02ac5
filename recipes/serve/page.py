"""What the four pages share: uploads, a folder for each result, messages and the command line."""

import functools
import re
import secrets
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from toolkit import UserError, logger

MAX_UPLOAD_MIB = 1024
# Gradio's own refusal of a large file would show its name as HTML, so this one comes first.
REFUSE_LARGE_FILES = f"""<script>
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
Updates = dict[Any, Any]
"""New values by component. Components that are left out stay as they are."""


class Page:
    """The parts of a page that do not depend on the kind of model.

    Whatever differs between tabs must be kept in a `gr.State`, never on this object.
    """

    def __init__(
        self, blocks: gr.Blocks, model: str, options: dict[str, str], folder: Path
    ) -> None:
        self.blocks, self.model, self._folder = blocks, model, folder
        self._flags = [f"--{name.replace('_', '.')}={value}" for name, value in options.items()]
        # Gradio's pop-ups and Markdown would read a file's name as HTML, so these are text boxes.
        box = functools.partial(gr.Textbox, lines=2, interactive=False)
        self.message = box(show_label=False, elem_id="message")
        label = "The same from the command line"
        self.command = box(label=label, buttons=["copy"], elem_id="command")
        self.message.unrender()
        self.command.unrender()

    def upload(self, what: str) -> gr.File:
        """Add a place to drop a file. Unlike Gradio's image and video inputs, it alters no byte."""
        label = f"{what}, of up to {MAX_UPLOAD_MIB:,} MiB"
        return gr.File(label=label, height=130, elem_id="upload")

    def new_path(self, name: str) -> Path:
        """Return a path in a new folder, whose address no other tab can guess."""
        folder = self._folder / secrets.token_hex(16)
        folder.mkdir()
        return folder / name

    def command_line(self, command: str, *words: object) -> Updates:
        """Show the `steadyloop` command that does the same, quoted for a shell."""
        line = ["steadyloop", command, self.model, *map(str, words), *self._flags]
        return {self.command: shlex.join(line)}

    def on(
        self,
        triggers: Sequence[Callable],
        handler: Callable[..., Updates],
        inputs: Sequence[Any] = (),
        shows_progress_on: Any = None,
    ) -> None:
        """Call `handler` at these events. Its error becomes the page's message.

        Call it once every component exists, since the handler may update any of them.
        """

        @functools.wraps(handler)
        def guarded(*values: Any, **named: Any) -> Updates:
            try:
                return handler(*values, **named)
            except UserError as error:
                # The user knows an upload by its name, not by where the server keeps it.
                folder = re.escape(str(self._folder))
                return {self.message: "Error: " + re.sub(rf"{folder}/\w+/", "", str(error))}
            except Exception as error:
                logger.exception("a request failed")
                return {self.message: f"Error: {type(error).__name__}; the terminal has details."}

        blocks = self.blocks.blocks.values()
        components = [block for block in blocks if isinstance(block, gr.components.Component)]
        gr.on(
            list(triggers),
            guarded,
            list(inputs),
            components,
            show_progress="full" if shows_progress_on else "hidden",
            show_progress_on=shows_progress_on,
            trigger_mode="once" if shows_progress_on else "always_last",
            api_visibility="private",
        )


def argument(path: Path) -> str:
    """Spell an upload's name for a command line, where a leading dash would make it a flag."""
    return f"./{path.name}" if path.name.startswith("-") else path.name
