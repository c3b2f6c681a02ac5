"""Using a trained inpainter on photos of any size."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from recipes.inpainting import refinement
from recipes.inpainting.compositing import Patch, check_margins, composite, feathered, grow_hole
from recipes.inpainting.config import MAX_SIDE
from recipes.inpainting.data.masks import read_mask
from recipes.inpainting.loading import load_model
from recipes.inpainting.pairing import Job, plan_jobs
from recipes.inpainting.performance import optimize_for_inference
from recipes.inpainting.windows import fill_in_windows, fill_wide_holes
from recipes.inpainting.writing import format_of, save_result
from toolkit import UserError, files, logger, require
from toolkit.data import open_image, to_rgb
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
        return composite(*self._inpaint(image, mask, grow, feather, invert_mask, refine))

    def fill_file(
        self,
        image: PathLike,
        mask: ImageLike,
        out: PathLike,
        *,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        """Fill from file to file, which also keeps metadata and 16-bit colour.

        Args:
            image: The image's path.
            mask: A path, a Pillow image or an array.
            out: The file to write or replace. Its suffix chooses the format.
            overwrite: Allow `out` to be the image or the mask itself.
            **options: `grow`, `feather`, `invert_mask` and `refine`, as in a call.
        """
        image, out = files.user_path(image), files.user_path(out)
        format_of(out)
        inputs = [image, files.user_path(mask)] if isinstance(mask, str | Path) else [image]
        require(
            overwrite or not (out.exists() and any(map(out.samefile, filter(Path.exists, inputs)))),
            f"{out} is one of the inputs; choose another file, or pass overwrite=True",
        )
        save_result(*self._inpaint(image, mask, **options), image, out)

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
            overwrite: Replace files in an input's folder too.
            skip_existing: Leave out the images that have a result.
            **options: `grow`, `feather`, `invert_mask` and `refine`, as in a call.
        """
        jobs = plan_jobs(images, masks, out, format, overwrite, skip_existing)
        fill_jobs(self, jobs, **options)
        return [job.out for job in jobs]

    def _inpaint(
        self,
        image: ImageLike,
        mask: ImageLike,
        grow: int = 0,
        feather: int = 0,
        invert_mask: bool = False,
        refine: bool = False,
    ) -> tuple[Image.Image, Patch]:
        check_margins(grow=grow, feather=feather)
        require(
            not refine or refinement.can_refine(self._model),
            "refinement needs a generator whose residual blocks are an nn.Sequential, `middle`",
        )
        opened = _open(image)
        hole = _read_hole(mask, invert_mask, opened.size, _name(image, "the image"))
        opacity = feathered(grow_hole(hole, grow), feather)
        require(
            not opacity.all(),
            f"with these margins {_name(mask, 'the mask')} is all hole; lower grow or feather",
        )
        rgb, hole = to_rgb(opened), opacity > 0
        if refine and hole.any():
            rgb, hole = self._refine(rgb, hole)
        if hole.any():
            rgb = fill_in_windows(self._fill, rgb, hole, self._window)
        return opened, Patch(rgb, opacity)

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
    name, (hole, rule, is_ambiguous) = _name(mask, "the mask"), read_mask(_open(mask))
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
    return open_image(files.user_path(image))


def _name(image: ImageLike, otherwise: str) -> str:
    return str(image) if isinstance(image, str | Path) else otherwise
