"""Where line segments come from: OpenCV, LSM-HAWP, or ZITS's wireframe files.

Segments are float32 rows of (y1, x1, y2, x2, score), in fractions of the image's sides.
"""

import hashlib
from collections import Counter
from contextlib import suppress
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import torch
from tqdm import tqdm

from recipes.inpainting.networks.fills import smooth_fill
from recipes.inpainting.networks.wireframe import INPUT_SIZE, WireframeDetector
from recipes.inpainting.structure.maps import resize, resize_known
from toolkit import SkipSample, UserError, distributed, files, require
from toolkit.checkpoint import InertUnpickler
from toolkit.data import Photo, Photos

_OPENCV_SIDE = 256
# OpenCV also reports the short dashes that curves and textures break into; edges cover those.
_SHORTEST = 0.07
_LOWEST_SCORE = 0.8
_MAX_WIREFRAME_BYTES = 16 << 20


def find_segments(
    rgb: np.ndarray, detector: WireframeDetector | None, hole: np.ndarray | None = None
) -> np.ndarray:
    """Detect with the network if there is one, else with OpenCV. Nothing in the hole is read."""
    side = INPUT_SIZE if detector else _OPENCV_SIDE
    if hole is None:
        rgb, hole = resize(rgb, side, side), np.zeros((side, side), bool)
    rgb, hole = resize_known(rgb, hole, side, side)
    image, mask = torch.from_numpy(rgb).permute(2, 0, 1)[None].float(), torch.from_numpy(hole)
    if detector:
        lines, scores, _ = detector(image.masked_fill(mask, 127.5).to(detector.tspan.device))
        found = torch.cat([lines[:, [1, 0, 3, 2]], scores[:, None]], 1)
        return found[scores > _LOWEST_SCORE].cpu().numpy()
    if hole.any():  # Without a fill, the hole's border would be the strongest line.
        filled = smooth_fill(image, mask[None, None].float())
        rgb = filled[0].permute(1, 2, 0).round().byte().numpy()
    lines = cv2.createLineSegmentDetector().detect(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))[0]
    if lines is None:
        return np.zeros((0, 5), np.float32)
    ends = (lines.reshape(-1, 4)[:, [1, 0, 3, 2]] + 0.5) / side
    ends = ends[np.hypot(*(ends[:, :2] - ends[:, 2:]).T) >= _SHORTEST]
    return np.column_stack([ends.clip(0, 1 - 1e-6), np.ones(len(ends))]).astype(np.float32)


class DetectedLines:
    """Whole photos' segments, cached under their content, so names and moves do not matter."""

    def __init__(self, detector: WireframeDetector | None, cache: Path) -> None:
        self._detector = detector
        name = f"opencv-{cv2.__version__}-{_OPENCV_SIDE}-{_SHORTEST}"
        if detector:
            tensors = (tensor.cpu().numpy().tobytes() for tensor in detector.state_dict().values())
            name = f"lsm-hawp-{hashlib.sha256(b''.join(tensors)).hexdigest()[:16]}"
        self._folder = cache / "lines" / name

    def __call__(self, photo: Photo) -> np.ndarray:
        try:
            key = hashlib.sha256(photo.content()).hexdigest()[:32]
        except OSError as error:
            raise SkipSample(f"{photo.name} cannot be read: {error.strerror}") from None
        path = self._folder / key[:2] / f"{key}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        segments = find_segments(photo.rgb(INPUT_SIZE), self._detector)
        try:
            with files.atomic(path, durable=False) as partial:
                np.save(partial, segments)
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror}; choose another --cache_dir"
            ) from None
        return segments

    def warm(self, photos: Photos, device: torch.device) -> None:
        """Fill the cache with the network's lines now, since loader workers cannot use the GPU."""
        if self._detector is None:
            return
        done = self._folder / f"{photos.fingerprint}.done"
        if not all(distributed.all_gather(done.exists())):
            self._detector.to(device)
            share = range(distributed.rank(), len(photos), distributed.world_size())
            progress = tqdm(share, "lines", unit="photo", disable=distributed.rank() > 0)
            for count, index in enumerate(progress):
                if count % 1000 == 0 and count < len(photos) // distributed.world_size():
                    distributed.all_gather(None)  # Meeting often keeps each wait short.
                with suppress(SkipSample):  # It is reported when training reaches it.
                    self(photos[index])
            self._detector.cpu()
            distributed.all_gather(None)
            files.write_text(done, "")


def _numpy_scalar(dtype: "_FloatType", data: bytes) -> float:
    return float(np.frombuffer(data, dtype.code)[0])


class _FloatType:
    def __init__(self, code: str, *_: object) -> None:
        self.code = {"f2": "<f2", "f4": "<f4", "f8": "<f8"}[code]

    def __setstate__(self, _: object) -> None:
        pass


class _WireframeUnpickler(InertUnpickler):
    """An unpickler that reads NumPy's float scalars without letting the file call NumPy."""

    def find_class(self, module: str, name: str) -> object:
        if module.startswith("numpy") and name in ("scalar", "dtype"):
            return _numpy_scalar if name == "scalar" else _FloatType
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 writes bytes this way.
            return lambda text, _: text.encode("latin1")
        return super().find_class(module, name)


def read_wireframe(path: Path) -> np.ndarray:
    try:
        require(path.stat().st_size <= _MAX_WIREFRAME_BYTES, "too large")
        with path.open("rb") as file:
            content = _WireframeUnpickler(file).load()
        lines = np.array(content["lines"], np.float32).reshape(-1, 4)
        segments = np.column_stack([lines, np.array(content["scores"], np.float32)])
        require(np.all(np.abs(lines - 0.5) < 1), "not fractions")
    except Exception:  # A damaged pickle can raise anything.
        raise SkipSample(
            f"{path} is not a wireframe file: lists of `lines`, as fractions, and of `scores`"
        ) from None
    return segments


class WireframeFiles:
    """Segments from `NAME.pkl`, at the photo's relative path or, as in ZITS, in one flat folder."""

    def __init__(self, folder: str, photos: Photos) -> None:
        self._root = files.user_path(folder)
        present = set(files.list_files(self._root, [".pkl"]))
        require(present, f"the wireframe folder {folder} is missing, or holds no .pkl files")
        wanted = {name: PurePosixPath(name).with_suffix(".pkl") for name in photos.names}
        self._files = {
            name: str(path) if str(path) in present else path.name for name, path in wanted.items()
        }
        uses = Counter(self._files.values())
        for name, file in self._files.items():
            require(file in present, f"{folder} has no wireframe file for {name}")
            require(
                uses[file] == 1,
                f"several photos, such as {name}, would share {folder}/{file}; "
                "lay the wireframes out in the same sub-folders as the photos",
            )

    def __call__(self, photo: Photo) -> np.ndarray:
        return read_wireframe(self._root / self._files[photo.name])
