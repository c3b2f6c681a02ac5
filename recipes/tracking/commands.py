"""The `steadyloop track` command."""

import argparse
import dataclasses
import re
from typing import Any

from recipes.tracking.config import TrackerConfig
from toolkit import files
from toolkit.config import MODEL_HELP

_SETTINGS = [field.name for field in dataclasses.fields(TrackerConfig)]


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("track", help="track targets through a video")
    # argparse would take a box that starts left of the frame, such as -4,12,16,14, for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"fear-xs, siamabc-tiny or siamabc-small, which are downloaded; or {MODEL_HELP}",
    )
    parser.add_argument("video", metavar="VIDEO", help="a file, or a folder of frames")
    parser.add_argument(
        "--box",
        metavar="X,Y,W,H",
        action="append",
        required=True,
        help="the target in the first frame, in pixels; repeat it for more targets",
    )
    parser.add_argument(
        "--start", metavar="FRAME", type=int, default=1, help="begin at this frame, counted from 1"
    )
    parser.add_argument("-o", "--out", required=True, help="a folder for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    group = parser.add_argument_group("override the model's tracker settings")
    for name in _SETTINGS:
        group.add_argument(f"--tracker.{name}", dest=name, metavar="X", default=argparse.SUPPRESS)
    parser.set_defaults(run=_track)


def _track(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from recipes.tracking.data.annotations import parse_box_flag
    from recipes.tracking.data.frames import open_video
    from recipes.tracking.inference import Tracker
    from recipes.tracking.video_results import check_request, track_video
    from toolkit.performance import keep_freed_memory

    boxes, video = list(map(parse_box_flag, arguments.box)), open_video(arguments.video)
    out, start, overwrite = files.user_path(arguments.out), arguments.start, arguments.overwrite
    check_request(video, len(boxes), out, start, overwrite)
    settings = {name: value for name, value in vars(arguments).items() if name in _SETTINGS}
    keep_freed_memory()
    tracker = Tracker.load(arguments.model, **settings)
    with tqdm(total=len(video) - start + 1, unit="frame", disable=None, leave=False) as bar:
        options = {"start": start, "overwrite": overwrite, "on_frame": lambda *_: bar.update()}
        track_video(tracker, video, boxes, out, **options)
