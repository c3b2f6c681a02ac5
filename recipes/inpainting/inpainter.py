"""Using a trained inpainter on photos of any size."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from recipes.inpainting import photo_files
from recipes.inpainting.config import MAX_SIDE, FtrConfig
from recipes.inpainting.masks import hole_in
from recipes.inpainting.model import Model
from recipes.inpainting.pretrained import Pretrained, open_pretrained, open_role, with_shapes
from recipes.inpainting.stages import complete_zits
from recipes.inpainting.windows import fill_in_windows
from toolkit import load_config, require
from toolkit.checkpoint import SavedModel
from toolkit.data import open_image, to_rgb
from toolkit.performance import Performance

Picture = str | Path | Image.Image | np.ndarray
PathLike = str | Path


def open_model(
    model: PathLike | SavedModel, companions: dict[str, PathLike | None], whole: bool = True
) -> tuple[Model, dict[str, Pretrained]]:
    """Build and load a model. With `whole` off, ZITS's generator may come without TSR and SSU."""
    given = open_pretrained(model, for_training=False)
    name = model.folder if isinstance(model, SavedModel) else model
    require("generator" in given, f"{name} holds no generator, but: {', '.join(given)}")
    trained, is_lama = given["generator"].config, "encoder" not in given
    config = trained if isinstance(trained, FtrConfig) else load_config(FtrConfig, "zits")
    if not is_lama:
        given |= {role: open_role(path, role) for role, path in companions.items() if path}
        config, given = complete_zits(config, given)
        for role, flag in (("transformer", "tsr"), ("upsampler", "ssu")) if whole else ():
            require(
                role in given,
                f"{name} is a ZITS generator: name its {flag.upper()} weights with --{flag}",
            )
    built = Model.build(with_shapes(dataclasses.replace(config, lama=is_lama), given.values()))
    built.load(given)
    built.painter.requires_grad_(False).eval()
    return built, given


class Inpainter:
    """Fills holes in photos.

    `model` is a run folder, a checkpoint, an exported folder, a Hub id, or a checkpoint of ZITS or
    LaMa. `tsr`, `ssu` and `detector` name the files that go with a published ZITS generator, if
    they do not lie beside it. `window` is the longest side that the network sees at once; by
    default, twice the side that it was trained at.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        tsr: PathLike | None = None,
        ssu: PathLike | None = None,
        detector: PathLike | None = None,
        window: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        require(window is None or 64 <= window <= MAX_SIDE, f"window must be from 64 to {MAX_SIDE}")
        self._model, _ = open_model(
            model, {"transformer": tsr, "upsampler": ssu, "detector": detector}
        )
        self._model.place(Performance.for_use(device))
        config = self._model.config
        self._window = window or min(max(2 * max(config.size, config.max_size), 64), 1024)

    def __call__(self, image: Picture, mask: Picture) -> Image.Image:
        """The photo with the mask's white filled in: upright, with its mode and profile."""
        return self._inpaint(image, mask)[0]

    def fill_file(self, image: PathLike, mask: Picture, out: PathLike) -> None:
        """The same from file to file, which also keeps EXIF data and 16-bit colour."""
        photo_files.check_format(Path(out))
        photo, hole = self._inpaint(image, mask)
        photo_files.save(photo, Path(out), Path(image).expanduser(), hole)

    def _inpaint(self, image: Picture, mask: Picture) -> tuple[Image.Image, np.ndarray]:
        photo, hole = _open(image), hole_in(_open(mask))
        _check_hole(photo.size, hole, _name(image, "the image"), _name(mask, "the mask"))
        if hole.any():
            filled = fill_in_windows(self._fill, to_rgb(photo), hole, self._window)
            photo = photo_files.pasted(photo, filled, hole)
        return photo, hole

    def _fill(self, rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
        return self._model.fill(rgb[None], hole[None])[0][0]


def _check_hole(size: tuple[int, int], hole: np.ndarray, image: str, mask: str) -> None:
    height, width = hole.shape
    require(
        size == (width, height),
        f"{mask} is {width}×{height}, but {image} is {size[0]}×{size[1]} when upright",
    )
    require(
        not hole.all(),
        f"{mask} is all hole, so there is nothing to fill it from. White is the hole",
    )


def _open(picture: Picture) -> Image.Image:
    if isinstance(picture, np.ndarray):
        require(
            picture.ndim == 2 or (picture.dtype == np.uint8 and picture.shape[2:] in ((3,), (4,))),
            f"an array must be [height, width], or uint8 RGB or RGBA, "
            f"not {picture.dtype} {picture.shape}",
        )
        is_wide = picture.dtype.itemsize == 8  # Pillow has no 64-bit modes.
        return Image.fromarray(picture.astype(np.float32) if is_wide else picture)
    if isinstance(picture, Image.Image):
        return ImageOps.exif_transpose(picture)
    return open_image(Path(picture).expanduser())


def _name(picture: Picture, otherwise: str) -> str:
    return str(picture) if isinstance(picture, str | Path) else otherwise
