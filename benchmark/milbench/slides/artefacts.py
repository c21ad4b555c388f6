"""Finds what has colour but is not tissue: pen ink, and the edges of coverslips."""

import cv2
import numpy as np

from milbench.slides.glass import MIN_CHROMA, Balanced, balance
from milbench.slides.ink import BLUR, FADING, RIM, THINNEST_STROKE, cool_ink, red_ink
from milbench.slides.morphology import opened, pixels, spread, widened

PAINTED_BLACK, BLACK, DIM, SHADED = 3, 80, 130, 215
LAST_BROWN_HUE = 25
SHORTEST_EDGE = 1000  # microns


def artefact_mask(overview: np.ndarray | Balanced, tissue: np.ndarray, mpp: float) -> np.ndarray:
    """1 where `tissue` is an artefact, for an RGB image of `mpp` microns per pixel."""
    overview = balance(overview)
    hsv = cv2.cvtColor(overview.image, cv2.COLOR_RGB2HSV)
    ink = cool_ink(overview, hsv, tissue, mpp) | red_ink(overview, hsv, tissue, mpp)
    return tissue & (widened(ink, RIM, mpp) | _shadows(hsv, overview.smooth, mpp))


def _shadows(hsv: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    """Black ink and glass edges, the tissue that they darken, and the sheen of dried mountant."""
    hue, saturation, value = cv2.split(hsv)
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    lit, neutral, dull = value > PAINTED_BLACK, chroma < MIN_CHROMA, chroma < 2 * MIN_CHROMA
    inky = neutral | smooth & dull & (hue > LAST_BROWN_HUE)
    found = opened(inky & lit & (value < BLACK), THINNEST_STROKE, mpp)
    if found.any():
        _, parts, boxes, _ = cv2.connectedComponentsWithStats(found)
        long = found & (boxes[:, 2:4].max(1) * mpp > SHORTEST_EDGE).take(
            np.asarray(parts, np.int32)
        )
        shade = spread(long, (lit & (value < DIM)).view(np.uint8), FADING, mpp)
        found = widened(found, RIM, mpp) | widened(shade, BLUR, mpp)
    grey = smooth & lit & neutral & (value < SHADED)
    side = pixels(FADING, mpp)
    return found | (cv2.blur(grey * 255, (side, side)) > 64) & dull
