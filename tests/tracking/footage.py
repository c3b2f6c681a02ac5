"""Small annotated clips for the tests: a bright square that crosses a textured background."""

from pathlib import Path

import av
import numpy as np
from PIL import Image

from recipes.tracking.data.annotations import box_line

SIZE = (96, 64)
TINY = {
    "model.backbone": "test_resnet",
    "model.template_size": 32,
    "model.search_size": 64,
    "model.width": 16,
    "model.projector_width": 16,
    "model.predictor_width": 8,
    "threads": 1,
}


def moving_square(count=12, seed=0):
    rng = np.random.default_rng(seed)
    background = np.array(Image.fromarray(rng.integers(0, 120, (8, 12, 3), np.uint8)).resize(SIZE))
    boxes = np.array([[8 + 3 * n % 66, 12 + (seed + n) % 30, 16, 14] for n in range(count)])
    frames = np.repeat(background[None], count, axis=0)
    for frame, (x, y, width, height) in zip(frames, boxes, strict=True):
        frame[y : y + height, x : x + width] = (250, 220, 40)
    return frames, boxes


def write_video(path, frames, keyframe_every=4, codec="libx264", describe=None, **options):
    """`describe(stream)` may set metadata, and `options` go to the encoder."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    header_first = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(str(path), "w", container_options=header_first) as container:
        stream = container.add_stream(codec, 25, {"crf": "8", "g": str(keyframe_every), **options})
        stream.height, stream.width = frames[0].shape[:2]
        if describe:
            describe(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def remux(source, path, skip=0, stamp=lambda packet: packet.pts):
    """Copy a video's packets, without the first `skip`, as a cut without re-encoding does."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in [packet for packet in old.demux() if packet.size][skip:]:
            packet.pts, packet.stream = stamp(packet), stream
            new.mux(packet)


def damage_frame(path, number):
    """Overwrite one packet with zeros."""
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux())[number])
    Path(path).write_bytes(Path(path).read_bytes().replace(packet, bytes(len(packet))))


def write_frames(folder, frames, pattern="{:08d}.jpg", first=1):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames, start=first):
        Image.fromarray(frame).save(Path(folder, pattern.format(number)), quality=95)


def write_boxes(path, boxes):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(map(box_line, boxes)))


def write_clips(root, names="abc", count=12):
    """Folders that each hold a video and a groundtruth.txt."""
    for seed, name in enumerate(names):
        frames, boxes = moving_square(count, seed)
        write_video(Path(root, name, "video.mp4"), frames)
        write_boxes(Path(root, name, "groundtruth.txt"), boxes)
    return str(root)
