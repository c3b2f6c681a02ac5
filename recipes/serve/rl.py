"""The policy page."""

from dataclasses import dataclass
from typing import Any

import gradio as gr

from recipes.rl.loading import load_with_env
from recipes.rl.visualization import write_gif
from recipes.serve.page import Changes, Job, Page, State, View
from toolkit import require


@dataclass(frozen=True)
class Task(State):
    seed: Any = 0


class PolicyPage(Page[Task]):
    empty = Task()

    def lay_out(self) -> None:
        # Code to import is named by the command line or the model, and never by the browser.
        self.network, self.config = load_with_env(self.model, self.options)
        gr.Markdown("# Policy\nChoose a test task by its seed, and press **Play**.")
        with gr.Row():
            with gr.Column(min_width=300):
                gr.Textbox(self.config.env, label="Environment", interactive=False)
                self.controls["seed"] = gr.Number(0, label="Seed", interactive=True)
                self.add_run_buttons("Play")
            with gr.Column(min_width=300):
                self.episode = gr.Image(
                    label="Episode", buttons=["download"], height=400, elem_id="episode"
                )

    def listen(self) -> None:
        self.on(self.controls["seed"].submit, lambda tab, _: self.start(tab))

    def run(self, state: Task, job: Job) -> Changes:
        seed, out = _seed(state), self.new_path("episode.gif")
        record = write_gif(self.network, self.config, seed, out).record
        status = f"Seed {seed}: a return of {record['reward']:.4g} in {record['ep_length']} steps."
        return {"results": (out,), "status": status}

    def draw(self, state: Task) -> View:
        return {self.episode: {"value": next(map(str, state.results), None), "interactive": False}}

    def commands(self, state: Task) -> list[list[Any]]:
        return [["play", "--seed", _seed(state), "-o", "episode.gif"]]


def _seed(state: Task) -> int:
    is_valid = isinstance(state.seed, int) and state.seed >= 0
    require(is_valid, "the seed must be a whole number, 0 or more")
    return state.seed


PAGE = PolicyPage
