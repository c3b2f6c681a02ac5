"""The policy page."""

import gradio as gr

from recipes.rl.loading import load_with_env
from recipes.rl.visualization import write_gif
from recipes.serve.page import Page, Updates
from toolkit import require


def build(page: Page, **overrides: str) -> None:
    # Code to import is named by the command line or the model, and never by the browser.
    network, config = load_with_env(page.model, overrides)

    gr.Markdown("# Policy\nChoose a test task by its seed, and press **Play**.")
    with gr.Row():
        with gr.Column(min_width=300):
            gr.Textbox(config.env, label="Environment", interactive=False)
            seed = gr.Number(0, label="Seed", precision=0)
            play_button = gr.Button("Play", variant="primary")
            page.message.render()
        with gr.Column(min_width=300):
            episode = gr.Image(label="Episode", buttons=["download"], height=400, elem_id="episode")
    page.command.render()

    def play(task: int | None) -> Updates:
        require(task is not None, "the seed must be a whole number")
        out = page.new_path("episode.gif")
        record = write_gif(network, config, int(task or 0), out).record
        outcome = f"Seed {task}: a return of {record['reward']:.4g} in {record['ep_length']} steps."
        command = page.command_line("play", "--seed", task, "-o", out.name)
        return {episode: str(out), page.message: outcome} | command

    page.on([page.blocks.load, play_button.click, seed.submit], play, [seed], episode)
