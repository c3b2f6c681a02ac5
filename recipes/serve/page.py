"""What the four pages share: one state for each tab, and how to open a file, run and report.

Events are handled one at a time, in order. Each changes the tab's state, and the page is then drawn
from that state alone. The model runs in the background, and a timer collects its result.
"""

import logging
import re
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import gradio as gr
from torch.nn.modules.module import register_module_forward_pre_hook

from recipes.serve import widgets
from toolkit import UserError, files, logger, require

Changes = dict[str, Any]
"""New values for some fields of a state."""
View = dict[Any, dict[str, Any]]
"""The properties of components."""


@dataclass(frozen=True)
class State:
    """All that a tab shows. Each page adds its own fields, whose defaults are the empty page."""

    status: str = ""
    file: Path | None = None
    name: str = ""
    """What the file is called on the user's machine."""
    results: tuple[Path, ...] = ()

    @property
    def stem(self) -> str:
        """The start of a result's name."""
        return self.file.stem.lstrip("-") if self.file else ""


S = TypeVar("S", bound=State)


class _Stopped(BaseException):
    """The end of a job that is not wanted. No handler of a model's errors may catch it."""


@dataclass
class Job:
    """A run of the model in the background."""

    command: str
    progress: str = "Running…"
    is_stopped: bool = False
    future: Future[Changes] = field(init=False)

    def stop_if_asked(self, *_: object) -> None:
        if self.is_stopped:
            raise _Stopped


@dataclass
class Tab:
    """One browser tab's state, its job, and what has passed between it and the server."""

    state: Any
    job: Job | None = None
    command_of_results: str = ""
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    shown: dict[tuple[Any, str], Any] = field(default_factory=dict)
    """What the browser has for each property of each component."""
    heard: dict[str, Any] = field(default_factory=dict)
    """The value that each control last reported."""


_warnings: ContextVar[list[str]] = ContextVar("warnings")


def _note_warning(record: logging.LogRecord) -> bool:
    if record.levelno == logging.WARNING:
        _warnings.get([]).append(record.getMessage())
    return True


logger.addFilter(_note_warning)


class Page(ABC, Generic[S]):
    """A model's page. All tabs share it, so whatever differs between them is in their `Tab`."""

    empty: S
    takes = ""
    """The kind of file that the page opens, if any, such as "photo"."""
    example: Path

    def __init__(self, model: str, folder: Path, **options: str) -> None:
        self.model, self.options, self._folder = model, options, folder
        self._worker = ThreadPoolExecutor(1)
        self._tabs: WeakValueDictionary[str | None, Tab] = WeakValueDictionary()
        self.controls: dict[str, Any] = {}
        """The components that set a field of the state, by the field's name."""
        self._tab, self._timer = gr.State(Tab(self.empty)), gr.Timer(0.5, active=False)
        self.lay_out()
        label = "The same from the command line"
        self._command = gr.Textbox(label=label, lines=2, buttons=["copy"], elem_id="command")
        self._inputs = gr.File(label="Save these where you run it", elem_id="inputs", visible=False)
        self._message = widgets.message()

    @abstractmethod
    def lay_out(self) -> None:
        """Load the model, and add the page's own components."""

    def listen(self) -> None:
        """Connect the page's own events, with `on`."""

    def open(self, path: Path) -> Changes:
        """Read a file into the empty state."""
        raise NotImplementedError

    @abstractmethod
    def run(self, state: S, job: Job) -> Changes:
        """Run the model. The user may change the tab's state meanwhile."""

    @abstractmethod
    def draw(self, state: S) -> View:
        """Return what the page's own components show."""

    @abstractmethod
    def commands(self, state: S) -> list[list[Any]]:
        """Return the commands that do the same, without the model. A `Path` is a file to offer."""

    def add_run_buttons(self, verb: str) -> None:
        with gr.Row():
            self._run = gr.Button(verb, variant="primary", min_width=100)
            self._stop = gr.Button("Stop", min_width=100, interactive=False)

    def add_upload(self) -> None:
        """Add a place to drop a file. Unlike Gradio's image and video inputs, it alters no byte."""
        label = f"Your {self.takes}, of up to {widgets.MAX_UPLOAD_MIB:,} MiB"
        self._upload = gr.File(label=label, height=150, elem_id="upload")

    def new_path(self, name: str) -> Path:
        """Return a path in a new folder, whose address no other tab can guess."""
        folder = self._folder / secrets.token_hex(16)
        folder.mkdir()
        return folder / name

    def input_of(self, state: S) -> str | Path:
        """Name the open file for `commands`. A leading dash would make it a flag."""
        return self.example if state.file == self.example else re.sub("^-", "./-", state.name)

    def edit(self, tab: Tab, **changes: Any) -> None:
        """Change the state. Results that the new state would not give are dropped."""
        command, tab.error = self._spell(tab.state)[0], ""
        tab.state = replace(tab.state, **changes)
        if self._spell(tab.state)[0] != command:
            tab.state = replace(tab.state, results=(), status=changes.get("status", ""))

    def open_file(self, tab: Tab, path: Path | None, name: str) -> None:
        """Replace the whole state. A file that is refused, or too large to send, leaves none."""
        self.stop(tab)
        tab.state, tab.error, tab.warnings = self.empty, "", []
        _warnings.set(tab.warnings)
        if not (path and path.resolve().is_relative_to(self._folder.resolve())):
            raise UserError(f"{name} is over the limit of {widgets.MAX_UPLOAD_MIB:,} MiB")
        tab.state = replace(self.empty, file=path, name=name, **self.open(path))

    def start(self, tab: Tab) -> None:
        self.stop(tab)
        self.edit(tab, results=(), status="")
        require(tab.state.file or not self.takes, f"no {self.takes} is open. Drop one first")
        state, job = tab.state, Job(self._spell(tab.state)[0])

        def work() -> Changes:
            # Every model calls a module often, so this is where any of them can be stopped.
            with register_module_forward_pre_hook(job.stop_if_asked):
                job.stop_if_asked()
                return self.run(state, job)

        tab.job, job.future = job, self._worker.submit(copy_context().run, work)

    def stop(self, tab: Tab) -> None:
        if tab.job:
            tab.job.is_stopped, tab.job = True, None
            self.edit(tab, status="Stopped.")

    def close(self) -> None:
        """Stop every tab's job, and wait until none writes to the folder."""
        for tab in list(self._tabs.values()):
            self.stop(tab)
        self._worker.shutdown()

    def connect(self, blocks: gr.Blocks) -> None:
        """Connect all events."""
        self._outputs = [
            x for x in blocks.blocks.values() if isinstance(x, gr.components.Component)
        ]
        self.on(self._run.click, lambda tab, _: self.start(tab))
        self.on(self._stop.click, lambda tab, _: self.stop(tab))
        for trigger in (self._timer.tick, *(control.change for control in self.controls.values())):
            self.on(trigger, lambda *_: None, trigger_mode="always_last")
        if self.takes:
            self.on(
                blocks.load, lambda tab, _: self.open_file(tab, self.example, self.example.name)
            )
            self.on(self._message.upload, lambda tab, file: self.open_file(tab, None, file.name))
            self.on(self._upload.upload, self._open_upload, self._upload, show_progress="full")
        else:
            self.on(blocks.load, lambda tab, _: self.start(tab))
        blocks.unload(self._leave)
        self.listen()

    def on(
        self, trigger: Callable, act: Callable[[Tab, Any], object], source: Any = None, **how: Any
    ) -> None:
        """Call `act` at an event, with the value of `source` or else with the event's data."""

        def handle(tab: Tab, event: gr.EventData, request: gr.Request, *values: Any) -> View:
            self._tabs[request.session_hash] = tab
            if source:
                tab.shown[source, "value"] = values[-1]
            controls = dict(zip(self.controls, values, strict=False))
            return self.respond(tab, lambda: act(tab, values[-1] if source else event), **controls)

        inputs = [self._tab, *self.controls.values(), *filter(None, [source])]
        # By default Gradio drops an event while the last of its kind is being handled.
        how = {"trigger_mode": "multiple", "show_progress": "hidden"} | how
        how |= {"concurrency_id": "page", "api_visibility": "private", "show_progress_on": source}
        # Its preprocessing would refuse a number past a slider's end with a pop-up.
        trigger(handle, inputs, self._outputs, preprocess=False, **how)

    def respond(self, tab: Tab, act: Callable[[], object], **controls: Any) -> View:
        """Take in the controls' values, act, and return what the browser does not show yet."""
        with self._reporting(tab):
            for name, value in controls.items():
                self._hear(tab, name, value)
            act()
        with self._reporting(tab):
            if (job := tab.job) and job.future.done():
                tab.job, tab.command_of_results = None, job.command
                tab.state = replace(tab.state, **job.future.result())
        view: View = {}
        with self._reporting(tab):
            view = self.draw(tab.state)
        updates: View = {}
        for component, properties in [*view.items(), *self._draw_shared(tab).items()]:
            for key, value in properties.items():
                if tab.shown.get((component, key), ...) != value:
                    tab.shown[component, key] = value
                    updates.setdefault(component, gr.skip())[key] = value
        return updates or gr.skip()

    def _hear(self, tab: Tab, name: str, value: Any) -> None:
        """Take a control's value if the user changed it. An event may carry an outdated one."""
        control, is_new = self.controls[name], tab.heard.get(name, ...) != value
        is_first, tab.heard[name] = (control, "value") not in tab.shown, value
        if is_first or not is_new or value == tab.shown[control, "value"]:
            return
        if isinstance(control, gr.Slider) and value is None:
            return  # The user has emptied its box to type a number.
        tab.shown[control, "value"] = value
        if isinstance(control, gr.Slider):
            maximum = tab.shown.get((control, "maximum"), control.maximum)
            value = max(min(round(value), maximum), control.minimum)
        self.edit(tab, **{name: value})

    def _leave(self, request: gr.Request) -> None:
        if tab := self._tabs.get(request.session_hash):
            self.stop(tab)

    def _open_upload(self, tab: Tab, file: dict[str, Any]) -> None:
        # Gradio stores the file under a name without a shell's special characters.
        self.open_file(tab, Path(file["path"]), file["orig_name"])

    def _draw_shared(self, tab: Tab) -> View:
        state, job = tab.state, tab.job
        command, inputs, problem = self._spell(state)
        status = job.progress if job else state.status
        if state.results and command != tab.command_of_results:
            command = tab.command_of_results
            status += " Your changes since it started are not in this result or its command."
        error = tab.error or problem
        message = {
            "status": "" if error and not job else status,
            "warning": "\n".join(
                f"Warning: {self._reword(x)}" for x in dict.fromkeys(tab.warnings)
            ),
            "error": error and f"Error: {self._reword(error)}",
        }
        view = {control: {"value": getattr(state, name)} for name, control in self.controls.items()}
        if self.takes:
            view[self._upload] = {"value": None}  # Only an empty one takes a file.
        return view | {
            self._message: {"value": message},
            self._command: {"value": command, "interactive": False},
            self._inputs: {"value": inputs or None, "visible": bool(inputs)},
            self._run: {"interactive": not job},
            self._stop: {"interactive": bool(job)},
            self._timer: {"active": bool(job)},
        }

    def _spell(self, state: S) -> tuple[str, list[str], str]:
        """Return the command line, the files to offer with it, and any fault that prevents it."""
        try:
            commands = self.commands(state) if state.file or not self.takes else []
        except UserError as error:
            return "", [], str(error)
        flags = [
            f"--{name.replace('_', '.')}={_from_anywhere(value) if name == 'config' else value}"
            for name, value in self.options.items()
        ]
        lines = []
        for verb, *rest in commands:
            words = [word.name if isinstance(word, Path) else str(word) for word in rest]
            lines.append(["steadyloop", verb, _from_anywhere(self.model), *words, *flags])
        inputs = [str(word) for words in commands for word in words if isinstance(word, Path)]
        return " &&\n".join(f"{shlex.join(line)} --overwrite" for line in lines), inputs, ""

    @contextmanager
    def _reporting(self, tab: Tab) -> Iterator[None]:
        """Send errors and the log's warnings to the tab."""
        token = _warnings.set(tab.warnings)
        try:
            yield
        except UserError as error:
            tab.error = str(error)
        except Exception as error:
            logger.exception("a request failed")
            tab.error = f"{type(error).__name__}; the terminal has details"
        finally:
            _warnings.reset(token)

    def _reword(self, text: str) -> str:
        """Leave out where the server keeps a file, and advice about flags."""
        text = re.sub(rf"{re.escape(str(self._folder))}/\w+/", "", text)
        return re.sub(r"[;.] [^;.]*(?<!\S)--[a-z][^;]*", "", text)


def _from_anywhere(name: str) -> str:
    """Make a local path absolute, since the command is pasted where the downloads are."""
    path = files.user_path(name)
    return str(path.absolute()) if path.exists() else name
