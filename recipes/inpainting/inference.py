"""Using a trained inpainter on photos of any size."""

import math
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
from recipes.inpainting.model import generator_inputs
from recipes.inpainting.networks.tensors import to_uint8
from recipes.inpainting.pairing import Job, plan_jobs
from recipes.inpainting.performance import optimize_for_inference
from recipes.inpainting.picture import Picture
from recipes.inpainting.structure.guidance import StructureRestorer
from recipes.inpainting.structure.maps import resize, resize_known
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

    @property
    def uses_structure(self) -> bool:
        """Whether this is a ZITS model, which has edges and lines, and so takes a `guide`."""
        return self._model.restorer is not None

    def __call__(
        self,
        image: ImageLike,
        mask: ImageLike,
        *,
        guide: ImageLike | None = None,
        grow: int = 0,
        feather: int = 0,
        invert_mask: bool = False,
        refine: bool = False,
    ) -> Image.Image:
        """Fill the hole, and return the image upright, with its mode and colour profile.

        Args:
            image: A path, a Pillow image or an array.
            mask: The same, with the upright image's size. White, painted or erased is the hole.
            guide: White strokes on black, of the same size, for a ZITS model to follow.
            grow: Widen the hole by this many pixels, to take in an object's rim.
            feather: Fade the fill into the image over this many more pixels.
            invert_mask: Fill the other part of the mask.
            refine: Keep wide holes in large images sharp, by LaMa's refinement. It is slow.
        """
        options: dict[str, Any] = {"grow": grow, "feather": feather, "invert_mask": invert_mask}
        return self.fill(_picture(image), mask, guide=guide, refine=refine, **options).image

    def structure(self, image: ImageLike, mask: ImageLike, **options: Any) -> Image.Image:
        """Draw a ZITS model's completed edges in red and its lines in cyan, at the image's size.

        Args:
            image: As in a call.
            mask: Likewise.
            **options: `guide`, `grow`, `feather` and `invert_mask`, as in a call.
        """
        layers, opacity, _ = self._read(_picture(image), mask, **options)
        scale = min(self._window / max(opacity.shape), 1)
        size = (math.ceil(scale * length) for length in opacity.shape)
        layers, hole = resize_known(layers, opacity > 0, *size)
        (maps,) = to_uint8(self._restorer().restore(layers[None], hole[None]))
        return Image.fromarray(resize(maps[..., [0, 1, 1]], *opacity.shape))

    def onnx_inputs(
        self, image: ImageLike, mask: ImageLike, **options: Any
    ) -> dict[str, np.ndarray]:
        """Return the inputs of this model's ONNX export. The arguments are those of `structure`."""
        layers, opacity, _ = self._read(_picture(image), mask, **options)
        layers, holes, cpu = layers[None], opacity[None] > 0, torch.device("cpu")
        inputs = generator_inputs(self._model.config, cpu, image=layers[..., :3], mask=holes)
        if self.uses_structure:
            inputs["sketch"] = self._restorer().restore(layers, holes)
        return {name: maps.numpy(force=True) for name, maps in inputs.items()}

    def fill_file(
        self,
        image: PathLike,
        mask: ImageLike,
        out: PathLike,
        *,
        overwrite: bool = False,
        strip_metadata: bool = False,
        structure_out: PathLike | None = None,
        refine: bool = False,
        **options: Any,
    ) -> None:
        """Fill from file to file, which also keeps metadata and 16-bit colour.

        Args:
            image: The image's path.
            mask: A path, a Pillow image or an array.
            out: The file to write. Its suffix chooses the format.
            overwrite: Replace `out` if it exists.
            strip_metadata: Keep only the colour space and the resolution.
            structure_out: A file for the picture that `structure` draws.
            refine: As in a call.
            **options: `guide`, `grow`, `feather` and `invert_mask`, as in a call.
        """
        paths = [files.user_path(path) for path in (out, structure_out) if path is not None]
        for path in paths:
            format_of(path)
            files.require_replaceable(path, overwrite)
        # It is drawn first, since the result may replace the image.
        drawn = self.structure(image, mask, **options) if structure_out else None
        filled = self.fill(Picture.open(image), mask, refine=refine, **options)
        filled.save(paths[0], overwrite=overwrite, strip_metadata=strip_metadata)
        if drawn:
            Picture.from_image(drawn).save(paths[1], overwrite=overwrite)

    def fill_folder(
        self,
        images: PathLike,
        masks: PathLike,
        out: PathLike,
        *,
        format: str | None = None,
        overwrite: bool = False,
        skip_existing: bool = False,
        structure_out: PathLike | None = None,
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
            structure_out: A folder for the pictures that `structure` draws.
            **options: `strip_metadata`, and the options of a call.
        """
        jobs = plan_jobs(images, masks, out, format, overwrite, skip_existing, structure_out)
        fill_jobs(self, jobs, overwrite=overwrite, **options)
        return [job.out for job in jobs]

    def fill(
        self, picture: Picture, mask: ImageLike, *, refine: bool = False, **options: Any
    ) -> Picture:
        """Do what a call does to a `Picture`, which can be filled again or saved without loss."""
        require(
            not refine or refinement.can_refine(self._model),
            "refinement needs a generator whose residual blocks are an nn.Sequential, `middle`",
        )
        layers, opacity, gain = self._read(picture, mask, **options)
        hole = opacity > 0
        if refine and hole.any():
            layers, hole = self._refine(layers, hole)
        if hole.any():
            layers = fill_in_windows(self._fill, layers, hole, self._window)
        return picture.patched(Patch(layers[..., :3], opacity, gain))

    def _restorer(self) -> StructureRestorer:
        if self._model.restorer is None:
            raise UserError(
                "this is a LaMa model, which has no edges or lines to steer or to show; "
                "--guide and --structure_out need a ZITS model, trained without --lama"
            )
        return self._model.restorer

    def _read(
        self,
        picture: Picture,
        mask: ImageLike,
        *,
        guide: ImageLike | None = None,
        grow: int = 0,
        feather: int = 0,
        invert_mask: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the colours with any strokes as a fourth channel, the opacity, and the gain."""
        check_margins(grow=grow, feather=feather)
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
        if guide is not None:
            self._restorer()
            rgb = np.dstack([rgb, _read_strokes(guide, hole, str(picture.source)) * np.uint8(255)])
        return rgb, opacity, gain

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
    if options.get("guide") is not None or any(job.structure_out for job in jobs):
        inpainter._restorer()  # A LaMa model is refused once, and not for each photo.
    for job in tqdm(jobs, unit="photo", disable=len(jobs) < 2 or None):
        try:
            inpainter.fill_file(
                job.image, job.mask, job.out, structure_out=job.structure_out, **options
            )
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
    _require_size(name, hole, size, image)
    hole, how = (~hole, "inverted") if inverts else (hole, f"read so that {rule}")
    require(not hole.all(), f"{name} is all hole when {how}, so there is nothing to fill it from")
    if is_ambiguous and not inverts and getattr(mask, "dtype", None) != np.bool_:
        logger.warning(
            f"{name} was {how}: {hole.mean():.0%} of the image. --invert_mask swaps the parts"
        )
    return hole


def _read_strokes(guide: ImageLike, hole: np.ndarray, image: str) -> np.ndarray:
    name, strokes = _name(guide, "the guide"), read_mask(_open(guide)).hole
    _require_size(name, strokes, hole.shape[::-1], image)
    require(strokes.mean() <= 0.5, f"{name} is mostly white; draw white strokes on black")
    if strokes[hole].any():
        return strokes
    logger.warning(f"{name} has no stroke inside the hole, so it changes nothing")
    return strokes & hole


def _require_size(name: str, pixels: np.ndarray, size: tuple[int, ...], image: str) -> None:
    height, width = pixels.shape
    require(
        size == (width, height),
        f"{name} is {width}×{height}, but {image} is {size[0]}×{size[1]} when upright",
    )


def _name(mask: ImageLike, otherwise: str = "the mask") -> str:
    return str(mask) if isinstance(mask, str | Path) else otherwise


def _picture(image: ImageLike) -> Picture:
    if isinstance(image, str | Path):
        return Picture.open(image)
    return Picture.from_image(_open(image))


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
