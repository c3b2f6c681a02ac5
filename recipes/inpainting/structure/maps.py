"""Structure maps: an image's edges and straight lines, as the two channels of a uint8 array."""

import cv2
import numpy as np
from skimage.draw import line_aa
from skimage.feature import canny

LINE_THRESHOLD = 0.85
LUMA = (0.2125, 0.7154, 0.0721)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    shrinks = height < image.shape[0] and width < image.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def resize_touched(hole: np.ndarray, height: int, width: int) -> np.ndarray:
    """The hole at another size, grown to every pixel that it overlaps."""
    return resize(hole.astype(np.float32), height, width) > 0


def resize_known(
    rgb: np.ndarray, hole: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """An image and its hole at another size. Whatever the hole touches becomes hole, and black."""
    if hole.shape != (height, width):
        rgb = resize(rgb * ~hole[..., None], height, width)
        hole = resize_touched(hole, height, width)
    return rgb * ~hole[..., None], hole


def find_edges(rgb: np.ndarray, sigma: float, hole: np.ndarray | None = None) -> np.ndarray:
    """Canny's edges. With a hole, from the known pixels alone, and none along its border."""
    return canny(rgb @ (np.array(LUMA) / 255), sigma, mask=None if hole is None else ~hole)


def draw_lines(
    segments: np.ndarray, height: int, width: int, threshold: float = LINE_THRESHOLD
) -> np.ndarray:
    """Draw rows of (y1, x1, y2, x2, score), in fractions of the sides, as a float map."""
    canvas = np.zeros((height, width), np.float32)
    ends = segments[segments[:, 4] > threshold, :4] * np.array([height, width] * 2, np.float32)
    if strokes := [line_aa(*segment) for segment in ends.astype(int).tolist()]:
        rows, columns, intensity = map(np.concatenate, zip(*strokes, strict=True))
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = (rows * width + columns)[inside]
        np.maximum.at(canvas.ravel(), places, intensity[inside].astype(np.float32))
    return canvas


def stack_structure(edges: np.ndarray, lines: np.ndarray) -> np.ndarray:
    return np.dstack([edges.view(np.uint8) * 255, lines_to_uint8(lines)])


def lines_to_uint8(lines: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(lines, alpha=255)


def known_structure(
    rgb: np.ndarray, hole: np.ndarray, lines: np.ndarray, sigma: float
) -> np.ndarray:
    """TSR's input. Edges found in the whole image would leak the hole's content."""
    return stack_structure(find_edges(rgb, sigma, hole), lines * ~hole)
