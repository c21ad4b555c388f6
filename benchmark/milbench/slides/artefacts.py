"""Finds what has colour but is not tissue: pen ink, and the edges of coverslips.

Colour alone would also take haematoxylin for blue ink and blood for red. So each rule starts from
a core that no common stain gives, and spreads from there to what looks like it. Ink lies above the
focal plane, which makes it smooth.
"""

import cv2
import numpy as np

from milbench.slides.tissue import MIN_CHROMA, smooth_mask, white_balanced

# Hues are OpenCV's, in steps of 2°; saturations and values run to 255.
GREEN_CORE, BLUE_CORE = ((40, 70, 30), (100, 255, 255)), ((100, 160, 50), (119, 255, 255))
COOL = ((35, 10, 0), (122, 255, 255))
RED_CORES = (((172, 150, 140), (180, 255, 255)), ((0, 150, 140), (6, 255, 255)))
PAINTED_BLACK, BLACK, DIM, SHADED = 3, 80, 130, 215
LAST_BROWN_HUE = 25
STAIN_SHARE = 0.25
# In microns:
THINNEST_STROKE, SHORTEST_EDGE = 25, 1000
RIM, BLUR, HALO, FADING = 30, 60, 150, 400


def artefact_mask(overview: np.ndarray, tissue: np.ndarray, mpp: float) -> np.ndarray:
    """1 where `tissue` is an artefact, for an RGB image of `mpp` microns per pixel."""
    hsv = cv2.cvtColor(white_balanced(overview), cv2.COLOR_RGB2HSV)
    smooth = smooth_mask(overview)
    found = _cool_ink(hsv, tissue, smooth, mpp) | _red_ink(hsv, tissue, smooth, mpp)
    return tissue & (_widened(found, RIM, mpp) | _shadows(hsv, smooth, mpp))


def _cool_ink(hsv: np.ndarray, tissue: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    cores = _strokes(_within(hsv, GREEN_CORE) | _within(hsv, BLUE_CORE), mpp)
    if not cores.any():
        return cores
    cool = _within(hsv, COOL) & tissue
    if np.count_nonzero(cool > smooth) > STAIN_SHARE * np.count_nonzero(tissue):
        # The stain itself is blue or green, as in trichrome or a counterstain.
        return _widened(_mostly(cores, smooth), RIM, mpp)
    return _spread(cores, cool, FADING, mpp) | _touching(cool & smooth | cores, cores)


def _red_ink(hsv: np.ndarray, tissue: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    """Unlike blood, it is smooth and has glass beside it."""
    cores = _strokes(_within(hsv, RED_CORES[0]) | _within(hsv, RED_CORES[1]), mpp)
    if not cores.any():
        return cores
    strokes = _widened(_mostly(cores, smooth), HALO, mpp)
    rims = strokes - cv2.erode(strokes, np.ones((3, 3), np.uint8))
    return _mostly(strokes, 1 - tissue, rims) & _widened(cores, BLUR, mpp)


def _shadows(hsv: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    """Black ink and glass edges, the tissue that they darken, and the sheen of dried mountant."""
    hue, saturation, value = cv2.split(hsv)
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    lit, neutral, dull = value > PAINTED_BLACK, chroma < MIN_CHROMA, chroma < 2 * MIN_CHROMA
    inky = neutral | smooth & dull & (hue > LAST_BROWN_HUE)
    found = _strokes(inky & lit & (value < BLACK), mpp)
    if found.any():
        _, parts, boxes, _ = cv2.connectedComponentsWithStats(found)
        long = found & (boxes[:, 2:4].max(1) * mpp > SHORTEST_EDGE).take(
            np.asarray(parts, np.int32)
        )
        shade = _spread(long, (lit & (value < DIM)).view(np.uint8), FADING, mpp)
        found = _widened(found, RIM, mpp) | _widened(shade, BLUR, mpp)
    grey = smooth & lit & neutral & (value < SHADED)
    side = _pixels(FADING, mpp)
    return found | (cv2.blur(grey * 255, (side, side)) > 64) & dull


def _within(hsv: np.ndarray, bounds: tuple[tuple[int, ...], tuple[int, ...]]) -> np.ndarray:
    return cv2.inRange(hsv, np.array(bounds[0]), np.array(bounds[1])) // 255


def _pixels(microns: float, mpp: float) -> int:
    return max(1, round(microns / mpp))


def _strokes(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Without what is thinner than a pen can draw, such as nuclei."""
    square = np.ones((_pixels(THINNEST_STROKE, mpp) | 1,) * 2, np.uint8)
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, square)


def _widened(mask: np.ndarray, microns: float, mpp: float) -> np.ndarray:
    return cv2.dilate(mask, np.ones((2 * _pixels(microns, mpp) + 1,) * 2, np.uint8))


def _spread(cores: np.ndarray, through: np.ndarray, microns: float, mpp: float) -> np.ndarray:
    return _touching(cores | through & _widened(cores, microns, mpp), cores)


def _parts(mask: np.ndarray) -> tuple[int, np.ndarray]:
    return cv2.connectedComponents(mask)


def _touching(mask: np.ndarray, cores: np.ndarray) -> np.ndarray:
    """The connected parts of a mask that hold a core."""
    count, parts = _parts(mask)
    kept = np.zeros(count, np.uint8)
    kept[parts[cores > 0]] = 1
    return kept[parts] & mask


def _mostly(mask: np.ndarray, quality: np.ndarray, judged: np.ndarray | None = None) -> np.ndarray:
    """The connected parts of a mask in which most pixels, or most judged ones, have a quality."""
    count, parts = _parts(mask)
    where = (mask if judged is None else judged) > 0
    votes = np.bincount(parts[where], quality[where] - 0.5, count)
    return (votes > 0)[parts] & mask
