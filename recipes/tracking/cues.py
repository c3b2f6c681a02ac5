"""What a tracker remembers of its target beside the template: its motion and its appearance.

A network that has learned to find objects scores any object highly once its target is gone. The
cosine between the features in a box and the target's recent ones tells the two apart.
"""

import numpy as np

_PARTS = (np.indices((3, 3)).reshape(2, -1).T + 0.5) / 3
"""The points that describe a box, as shares of its sides."""
# These are the weights of the latest frame in the running means.
_RATE, _VELOCITY_RATE = 0.1, 0.3


class Motion:
    """The target's recent velocity, trusted as far as it has foretold the next step."""

    def __init__(self) -> None:
        self._velocity = np.zeros(2)
        self._foretold = self._claimed = 0.0

    @property
    def expected(self) -> np.ndarray:
        """The next step, in pixels. For a target that shakes or bounces, it shrinks to nothing."""
        # This is the least-squares slope of the steps on the velocities before them.
        slope = self._foretold / self._claimed if self._claimed else 0
        return min(max(slope, 0), 1) * self._velocity

    def update(self, step: np.ndarray) -> None:
        self._foretold += _RATE * (float(self._velocity @ step) - self._foretold)
        self._claimed += _RATE * (float(self._velocity @ self._velocity) - self._claimed)
        self._velocity += _VELOCITY_RATE * (step - self._velocity)


class Appearance:
    """The running mean of the features at nine points of the target's box.

    Features are `[channels, rows, columns]`, and boxes are measured in their cells.
    """

    def __init__(self, features: np.ndarray, box: np.ndarray) -> None:
        self._parts = describe(features, box)

    def similarity(self, features: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the mean cosine with the target's parts, for each of `[..., 4]` boxes."""
        cells = features.reshape(len(features), -1)
        # `@` would wake BLAS's threads, which then spin on the cores that the network needs.
        products = np.einsum("kc,cp->kp", _unit(self._parts), cells)
        cosines = products / np.sqrt(np.einsum("cp,cp->p", cells, cells) + 1e-12)
        corners, weights = _bilinear(candidates, features.shape[-1])
        return (cosines[np.arange(len(_PARTS)), corners] * weights).sum(0).mean(-1)

    def update(self, parts: np.ndarray) -> None:
        self._parts += _RATE * (parts - self._parts)


def describe(features: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a unit vector for each part of one box."""
    corners, weights = _bilinear(box, features.shape[-1])
    return _unit((features.reshape(len(features), -1)[:, corners] * weights).sum(1).T)


def _bilinear(boxes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the four cells around each part of each box and their weights, `[4, ..., parts]`."""
    x, y = (
        (boxes[..., axis, None] + _PARTS[:, axis] * boxes[..., axis + 2, None]).clip(
            0, side - 1.001
        )
        for axis in (0, 1)
    )
    left, top = x.astype(int), y.astype(int)
    first, right, low = top * side + left, x - left, y - top
    corners = [first, first + 1, first + side, first + side + 1]
    weights = [(1 - low) * (1 - right), (1 - low) * right, low * (1 - right), low * right]
    return np.array(corners), np.array(weights, np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)
