"""Operations on masks of 0 and 1, with sizes in microns."""

from functools import reduce

import cv2
import numpy as np


def pixels(microns: float, mpp: float) -> int:
    return max(1, round(microns / mpp))


def square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def within(image: np.ndarray, *ranges: tuple[tuple[float, ...], tuple[float, ...]]) -> np.ndarray:
    found = (cv2.inRange(image, np.array(low), np.array(high)) for low, high in ranges)
    return reduce(cv2.bitwise_or, found) & 1


def opened(mask: np.ndarray, microns: float, mpp: float) -> np.ndarray:
    """Without what is thinner than that."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, square(pixels(microns, mpp) | 1))


def widened(mask: np.ndarray, microns: float, mpp: float) -> np.ndarray:
    return cv2.dilate(mask, square(2 * pixels(microns, mpp) + 1))


def spread(cores: np.ndarray, through: np.ndarray, microns: float, mpp: float) -> np.ndarray:
    return touching(cores | through & widened(cores, microns, mpp), cores)


def touching(mask: np.ndarray, cores: np.ndarray) -> np.ndarray:
    """The connected parts of a mask that hold a core."""
    count, parts = _parts(mask)
    kept = np.zeros(count, np.uint8)
    kept[parts[cores > 0]] = 1
    return kept[parts] & mask


def share_of_parts(mask: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """At each pixel of a mask, the share of its connected part that has a quality."""
    count, parts = _parts(mask)
    own = parts[mask > 0]
    shares = np.bincount(own, quality[mask > 0], count) / np.bincount(own, None, count).clip(1)
    return shares.astype(np.float32)[parts]


def _parts(mask: np.ndarray) -> tuple[int, np.ndarray]:
    return cv2.connectedComponents(mask)
