"""Using a trained inpainter on photos of any size."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from recipes.inpainting import refinement
from recipes.inpainting.compositing import Patch, alpha_of, check_margins, feathered, grow_hole
from recipes.inpainting.config import MAX_SIDE
from recipes.inpainting.data.masks import read_mask
from recipes.inpainting.loading import load_model
from recipes.inpainting.pairing import Job, plan_jobs
from recipes.inpainting.performance import optimize_for_inference
from recipes.inpainting.picture import Picture
from recipes.inpainting.windows import fill_in_windows, fill_wide_holes
from recipes.inpainting.writing import format_of
from toolkit import UserError, files, logger, require
from toolkit.data import open_image
from toolkit.performance import Performance

ImageLike = str | Path | Image.Image | np.ndarray
PathLike = str | Path


class Inpainter:
    """A model that fills holes in photos. `Inpainter(...)` and `Inpainter.load(...)` are the same.

    Args:
        model: `big-lama`, a run folder, a checkpoint, an exported folder, a Hub id, or a file of
            ZITS or LaMa.
        tsr: TSR's weights for a published ZITS generator, if they do not lie beside it.
        ssu: SSU's weights, likewise.
        detector: The LSM-HAWP line detector's weights, likewise.
        window: The longest side that the network sees at once. By default, twice the side that
            it was trained at.
        device: Where it runs. By default, the best one there is.
        generator_factory: `module:name`, for a model trained with `--generator.factory`.

    Example:
        inpainter = Inpainter.load("big-lama")
        inpainter("photo.jpg", "mask.png", grow=8).save("filled.png")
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
        optimize_for_inference(self._model, Performance.for_use(device))
        config = self._model.config
        self._window = window or min(max(2 * max(config.size, config.max_size), 64), 1024)

    @classmethod
    def load(
        cls, model: PathLike, device: str | torch.device | None = None, **options: Any
    ) -> Self:
        """Load a trained model.

        Args:
            model: As for `Inpainter`.
            device: Where it runs. By default, the best one there is.
            **options: The other arguments of `Inpainter`.
        """
        return cls(model, device=device, **options)

    def __call__(
        self,
        image: ImageLike,
        mask: ImageLike,
        *,
        grow: int = 0,
        feather: int = 0,
        invert_mask: bool = False,
        refine: bool = False,
    ) -> Image.Image:
        """Fill the hole, and return the image upright, with its mode and colour profile.

        Args:
            image: A path, a Pillow image or an array.
            mask: The same, with the upright image's size. White, painted or erased is the hole.
            grow: Widen the hole by this many pixels, to take in an object's rim.
            feather: Fade the fill into the image over this many more pixels.
            invert_mask: Fill the other part of the mask.
            refine: Keep wide holes in large images sharp, by LaMa's refinement. It is slow.
        """
        if isinstance(image, str | Path):
            picture = Picture.open(image)
        else:
            picture = Picture.from_image(_open(image))
        margins = {"grow": grow, "feather": feather}
        return self.fill(picture, mask, invert_mask=invert_mask, refine=refine, **margins).image

    def fill_file(
        self,
        image: PathLike,
        mask: ImageLike,
        out: PathLike,
        *,
        overwrite: bool = False,
        strip_metadata: bool = False,
        **options: Any,
    ) -> None:
        """Fill from file to file, which also keeps metadata and 16-bit colour.

        Args:
            image: The image's path.
            mask: A path, a Pillow image or an array.
            out: The file to write. Its suffix chooses the format.
            overwrite: Replace `out` if it exists.
            strip_metadata: Keep only the colour space and the resolution.
            **options: `grow`, `feather`, `invert_mask` and `refine`, as in a call.
        """
        out = files.user_path(out)
        format_of(out)
        files.require_replaceable(out, overwrite)
        filled = self.fill(Picture.open(image), mask, **options)
        filled.save(out, overwrite=overwrite, strip_metadata=strip_metadata)

    def fill_folder(
        self,
        images: PathLike,
        masks: PathLike,
        out: PathLike,
        *,
        format: str | None = None,
        overwrite: bool = False,
        skip_existing: bool = False,
        **options: Any,
    ) -> list[Path]:
        """Do what `steadyloop inpaint` does, and return the files that were written.

        Args:
            images: A folder of images, or one.
            masks: A folder of masks that are named after them, or one for all.
            out: The folder for the results.
            format: `png` (the default), `jpg`, `tif`, `webp`, `bmp`, or `same` as each image.
            overwrite: Replace files that exist.
            skip_existing: Leave out the images that have a result.
            **options: `strip_metadata`, and the options of a call.
        """
        jobs = plan_jobs(images, masks, out, format, overwrite, skip_existing)
        fill_jobs(self, jobs, overwrite=overwrite, **options)
        return [job.out for job in jobs]

    def fill(
        self,
        picture: Picture,
        mask: ImageLike,
        *,
        grow: int = 0,
        feather: int = 0,
        invert_mask: bool = False,
        refine: bool = False,
    ) -> Picture:
        """Do what a call does to a `Picture`, which can be filled again or saved without loss."""
        check_margins(grow=grow, feather=feather)
        require(
            not refine or refinement.can_refine(self._model),
            "refinement needs a generator whose residual blocks are an nn.Sequential, `middle`",
        )
        hole = _read_hole(mask, invert_mask, picture.image.size, str(picture.source))
        alpha = alpha_of(picture.image)
        if alpha is not None and hole.any() and np.array_equal(hole, alpha <= alpha.max() / 2):
            hole = alpha < alpha.max()  # A soft eraser's rim would stay as a translucent ring.
        opacity = feathered(grow_hole(hole, grow), feather)
        require(
            not opacity.all(),
            f"with these margins {_name(mask)} is all hole; lower grow or feather",
        )
        hole = opacity > 0
        rgb, gain = picture.colours(hole)
        if refine and hole.any():
            rgb, hole = self._refine(rgb, hole)
        if hole.any():
            rgb = fill_in_windows(self._fill, rgb, hole, self._window)
        return picture.patched(Patch(rgb, opacity, gain))

    def _fill(self, rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
        return self._model.fill(rgb[None], hole[None])[0][0]

    def _refine(self, rgb: np.ndarray, hole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the image with its wide holes filled, and the holes that are left."""
        config, remaining = self._model.config, hole
        side = min(max(config.size, config.max_size), config.crop or MAX_SIDE)
        if refinement.count_doublings(hole.shape, side):
            fill = partial(refinement.refine, self._model, side)
            limits = {"least_depth": side // 8, "most_pixels": refinement.MAX_PIXELS}
            rgb, remaining = fill_wide_holes(fill, rgb, hole, self._window, **limits)
        if np.array_equal(remaining, hole):
            logger.info("nothing to refine: the image is small, or its holes are thin")
        return rgb, remaining


def fill_jobs(inpainter: Inpainter, jobs: list[Job], **options: Any) -> None:
    """Write each job's result. One that fails is reported, and does not stop the rest."""
    failures = 0
    for job in tqdm(jobs, unit="photo", disable=len(jobs) < 2 or None):
        try:
            inpainter.fill_file(job.image, job.mask, job.out, **options)
        except UserError as error:
            if len(jobs) == 1:
                raise
            logger.warning(f"{error}; skipping it")
            failures += 1
    require(
        not failures,
        f"{failures} of the {len(jobs)} photos could not be filled; "
        f"{len(jobs) - failures} were written",
    )


def _read_hole(mask: ImageLike, inverts: bool, size: tuple[int, int], image: str) -> np.ndarray:
    """Read the hole that `mask` marks in the image of this name and `size`."""
    name, (hole, rule, is_ambiguous) = _name(mask), read_mask(_open(mask))
    height, width = hole.shape
    require(
        size == (width, height),
        f"{name} is {width}×{height}, but {image} is {size[0]}×{size[1]} when upright",
    )
    hole, how = (~hole, "inverted") if inverts else (hole, f"read so that {rule}")
    require(not hole.all(), f"{name} is all hole when {how}, so there is nothing to fill it from")
    if is_ambiguous and not inverts and getattr(mask, "dtype", None) != np.bool_:
        logger.warning(
            f"{name} was {how}: {hole.mean():.0%} of the image. --invert_mask swaps the parts"
        )
    return hole


def _name(mask: ImageLike) -> str:
    return str(mask) if isinstance(mask, str | Path) else "the mask"


def _open(image: ImageLike) -> Image.Image:
    if isinstance(image, str | Path):
        return open_image(files.user_path(image))
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    array = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.asarray(image)
    # Models return their masks with a batch axis and a channel axis of length 1.
    while array.ndim > 2 and 1 in (array.shape[0], array.shape[-1]) and not _is_colour(array):
        array = array[..., 0] if array.shape[-1] == 1 else array[0]
    require(
        array.ndim == 2 or _is_colour(array),
        f"an array must be [height, width], or uint8 RGB or RGBA, not {array.dtype} {array.shape}",
    )
    has_mode = array.dtype.name in ("bool", "uint8", "uint16", "int16", "int32")
    return Image.fromarray(array if has_mode else array.astype(np.float32))


def _is_colour(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] in ((3,), (4,))
