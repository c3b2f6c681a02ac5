"""Using a trained inpainter on photos of any size."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps

from recipes.inpainting.config import MAX_SIDE
from recipes.inpainting.data import image_files
from recipes.inpainting.data.mask_images import hole_in
from recipes.inpainting.loading import load_model
from recipes.inpainting.windows import fill_in_windows
from toolkit import require
from toolkit.data import open_image, to_rgb
from toolkit.performance import Performance

ImageLike = str | Path | Image.Image | np.ndarray
PathLike = str | Path


class Inpainter:
    """Fills holes in photos. `Inpainter(...)` and `Inpainter.load(...)` are the same.

    Args:
        model: A run folder, a checkpoint, an exported folder, a Hub id, or a checkpoint of ZITS
            or LaMa.
        tsr: TSR's weights for a published ZITS generator, if they do not lie beside it.
        ssu: The same for SSU.
        detector: The same for the LSM-HAWP line detector.
        window: The longest side that the network sees at once. By default, twice the side that
            it was trained at.
        device: Where it runs. By default, the best one there is.
        generator_factory: `module:name`, for a model trained with `--generator.factory`.

    Example:
        inpainter = Inpainter.load("runs/ftr/demo", device="cpu")
        inpainter("photo.jpg", "mask.png").save("filled.png")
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
        generator_factory: str | None = None,
    ) -> None:
        require(window is None or 64 <= window <= MAX_SIDE, f"window must be from 64 to {MAX_SIDE}")
        companions = {"transformer": tsr, "upsampler": ssu, "detector": detector}
        self._model, _ = load_model(model, companions, generator_factory)
        self._model.place(Performance.for_use(device))
        config = self._model.config
        self._window = window or min(max(2 * max(config.size, config.max_size), 64), 1024)

    @classmethod
    def load(
        cls, model: PathLike, device: str | torch.device | None = None, **options: Any
    ) -> Self:
        """Load a trained model.

        Args:
            model: A run folder, a checkpoint, an exported folder, a Hub id or an original file.
            device: Where it runs. By default, the best one there is.
            **options: The other arguments of `Inpainter`.
        """
        return cls(model, device=device, **options)

    def __call__(self, image: ImageLike, mask: ImageLike) -> Image.Image:
        """Fill the hole, and return the image upright, with its mode and colour profile.

        Args:
            image: A path, a Pillow image or an array.
            mask: The same, with the upright image's size. White is the hole.
        """
        return self._inpaint(image, mask)[0]

    def fill_file(self, image: PathLike, mask: ImageLike, out: PathLike) -> None:
        """Fill from file to file, which also keeps EXIF data and 16-bit colour.

        Args:
            image: The image's path.
            mask: A path, a Pillow image or an array. White is the hole.
            out: The file to write or replace. Its suffix chooses the format.
        """
        image_files.check_format(Path(out))
        result, hole = self._inpaint(image, mask)
        image_files.save(result, Path(out), Path(image).expanduser(), hole)

    def _inpaint(self, image: ImageLike, mask: ImageLike) -> tuple[Image.Image, np.ndarray]:
        result, hole = _open(image), hole_in(_open(mask))
        _check_hole(result.size, hole, _name(image, "the image"), _name(mask, "the mask"))
        if hole.any():
            filled = fill_in_windows(self._fill, to_rgb(result), hole, self._window)
            result = image_files.pasted(result, filled, hole)
        return result, hole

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


def _open(image: ImageLike) -> Image.Image:
    if isinstance(image, np.ndarray):
        require(
            image.ndim == 2 or (image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,))),
            f"an array must be [height, width], or uint8 RGB or RGBA, "
            f"not {image.dtype} {image.shape}",
        )
        is_wide = image.dtype.itemsize == 8  # Pillow has no 64-bit modes.
        return Image.fromarray(image.astype(np.float32) if is_wide else image)
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    return open_image(Path(image).expanduser())


def _name(image: ImageLike, otherwise: str) -> str:
    return str(image) if isinstance(image, str | Path) else otherwise
