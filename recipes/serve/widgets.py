"""Two components that Gradio lacks: the page's message, and a picture to click or paint on.

Gradio runs a filled-in template as JavaScript, so these templates are constant.
"""

import base64
import io
from typing import Any

import gradio as gr
from PIL import Image

MAX_UPLOAD_MIB = 1024
MARK = (255, 0, 128)
_PREVIEW_SIDE = 1024
PAGE_CSS = """
html { scroll-padding-bottom: 8em }
.gradio-container main { padding-bottom: 8em !important }
#message { position: fixed; inset: auto 0 0; z-index: 1000; border-radius: 0 }
#message p { margin: 0; padding: .6em 1em; white-space: pre-line; overflow-wrap: anywhere;
  text-align: center; color: #111; background: #e5e7eb; max-height: 25vh; overflow: auto }
#message p:empty { display: none }
#message .warning { background: #fde68a }
#message :is(.error, .lost) { background: #b91c1c; color: white }
"""
_MESSAGE_JS = """
const say = (kind, text) => element.querySelector(`.${kind}`).textContent = text;
const show = () => Object.entries(props.value || {}).forEach((line) => say(...line));
watch("value", show);
show();
// A server that was started again has another id, and knows nothing of this tab.
const ask = () => fetch("gradio_api/app_id").then((reply) => reply.text()).catch(() => "");
const first = ask(), lost = "Error: the server has stopped. Start it again, and reload this page.";
setInterval(async () => say("lost", await ask() === await first ? "" : lost), 2000);
// Gradio's own refusal of a large file would show its name as HTML, so this one comes first.
for (const kind of ["change", "drop"]) document.addEventListener(kind, (event) => {
  const file = (event.dataTransfer ?? event.target).files?.[0];
  if (!(file?.size > props.limit)) return;
  event.preventDefault();
  event.stopPropagation();
  trigger("upload", {name: file.name});
}, true);
// Gradio's text box reports only a key press as input, and so would miss a paste or a deletion.
document.addEventListener("input", ({target}) => {
  if (target.matches("textarea")) target.dispatchEvent(new KeyboardEvent("keypress"));
});
"""
_CANVAS_CSS = """
div { height: min(440px, 80vw); overflow: auto; display: grid; container-type: size }
canvas { margin: auto; max-width: none; cursor: crosshair;
  width: calc(var(--zoom, 1) * min(100cqw, 100cqh * var(--aspect, 1))) }
label { display: flex; gap: 1em; justify-content: center; padding: .4em }
"""
_CANVAS_JS = """
const canvas = element.querySelector("canvas"), pen = canvas.getContext("2d");
let picture, points;
function paint() {
  canvas.style.visibility = picture ? "" : "hidden";
  if (!picture) return;
  Object.assign(canvas, {width: picture.width, height: picture.height});
  canvas.style.setProperty("--aspect", picture.width / picture.height);
  pen.drawImage(picture, 0, 0);
  if (!points || !props.value.brush) return;
  Object.assign(pen, {lineWidth: props.value.brush, lineCap: "round", lineJoin: "round"});
  pen.strokeStyle = "#fffa";
  for (const [x, y] of [points[0], ...points]) pen.lineTo(x * canvas.width, y * canvas.height);
  pen.stroke();
}
function load() {
  const next = new Image(), url = props.value?.url;
  canvas.style.touchAction = props.value?.brush ? "pinch-zoom" : "";
  next.onload = () => { if (url === props.value?.url) paint(picture = next); };
  if (url) next.src = url; else paint(picture = null);
}
function follow(event) {
  const {left, top, width, height} = canvas.getBoundingClientRect();
  points?.push([(event.clientX - left) / width, (event.clientY - top) / height]);
  if (points) paint();
}
canvas.onpointerdown = (event) => {
  points = event.isPrimary && !event.button ? [] : null;
  canvas.setPointerCapture(event.pointerId);
  follow(event);
};
canvas.onpointermove = follow;
canvas.onpointerup = () => { if (points) trigger("input", {points}); points = null; };
canvas.onpointercancel = () => paint(points = null);
element.querySelector("input").oninput = (e) => canvas.style.setProperty("--zoom", e.target.value);
watch("value", load);
load();
"""


def message() -> Any:
    """Add lines at the foot of the window. Their `upload` event names a file that is too large."""
    roles = {"status": "status", "warning": "status", "error": "alert", "lost": "alert"}
    html = "".join(f'<p class="{kind}" role="{role}"></p>' for kind, role in roles.items())
    limit = MAX_UPLOAD_MIB << 20
    return gr.HTML(html_template=html, js_on_load=_MESSAGE_JS, elem_id="message", limit=limit)


def canvas(elem_id: str) -> Any:
    """Add a picture. Its `input` event has a stroke's `points`, as shares of width and height."""
    zoom = '<label>Zoom <input type="range" min="1" max="6" step="0.25" value="1"></label>'
    parts: Any = {"css_template": _CANVAS_CSS, "js_on_load": _CANVAS_JS, "container": True}
    return gr.HTML(html_template=f"<div><canvas></canvas></div>{zoom}", elem_id=elem_id, **parts)


def preview(image: Image.Image) -> Image.Image:
    """Resize a picture for the canvas."""
    scale = _PREVIEW_SIDE / max(image.size)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height), reducing_gap=3)


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
