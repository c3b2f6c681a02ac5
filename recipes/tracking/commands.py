"""`steadyloop track`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from recipes.tracking.config import TrackerConfig
from toolkit.config import MODEL_HELP

_SETTINGS = [field.name for field in dataclasses.fields(TrackerConfig)]


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("track", help="track one target through a video")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("video", metavar="VIDEO", type=Path, help="a file, or a folder of frames")
    parser.add_argument(
        "--box", metavar="X,Y,W,H", required=True, help="the target in the first frame, in pixels"
    )
    parser.add_argument("-o", "--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    group = parser.add_argument_group("override the model's tracker settings")
    for name in _SETTINGS:
        group.add_argument(f"--tracker.{name}", dest=name, metavar="X", default=argparse.SUPPRESS)
    parser.set_defaults(run=_track)


def _track(arguments: argparse.Namespace) -> None:
    from recipes.tracking import results
    from recipes.tracking.data.annotations import parse_box_flag
    from recipes.tracking.data.frames import open_frames
    from recipes.tracking.inference import Tracker

    video, out = arguments.video.expanduser(), arguments.out.expanduser()
    box, frames = parse_box_flag(arguments.box), open_frames(video)
    results.check_output_folder(out, video, arguments.overwrite)
    settings = {name: value for name, value in vars(arguments).items() if name in _SETTINGS}
    results.track_to_folder(Tracker.load(arguments.model, **settings), frames, box, out)
