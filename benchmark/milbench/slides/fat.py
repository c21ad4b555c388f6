"""Finds fat. Its cells are emptied when a section is made, and only a net of thin walls is left."""

import cv2
import numpy as np

from milbench.slides.glass import Balanced
from milbench.slides.morphology import opened, pixels, square, widened

# In microns:
THICKEST_WALL, CELL = 40, 160
# In grey levels:
FAINTEST_WALL, FAINTEST_STAIN, EMPTY, SHADOW = 6, 1.0, 235, 128
WALL_SHARE = 0.1


def fat_mask(
    overview: Balanced, stained: np.ndarray, artefacts: np.ndarray, mpp: float
) -> np.ndarray:
    """1 where faintly stained walls lie close together, and in the cells between them.

    Dust is too sparse for that, dirt and scratches have no stain, and the edges of solid tissue
    and of artefacts do not count.
    """
    red, green, blue = cv2.split(overview.image)
    thin = cv2.morphologyEx(
        green, cv2.MORPH_BLACKHAT, square(max(3, pixels(THICKEST_WALL, mpp) | 1))
    )
    solid = widened(opened(stained, THICKEST_WALL + 2 * mpp, mpp) | artefacts, 2 * mpp, mpp)
    walls = ((thin >= FAINTEST_WALL) & (green + thin >= EMPTY)).view(np.uint8) & (1 - solid)
    side = max(5, pixels(CELL, mpp) | 1)

    def local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.boxFilter(values, cv2.CV_32F, (side, side))

    net = local_mean(walls) >= WALL_SHARE
    if not net.any():
        return np.zeros_like(walls)
    # Eosin passes red and haematoxylin blue, and both absorb green. Noise cancels out.
    lead = cv2.addWeighted(red, 0.5, blue, 0.5, 0, dtype=cv2.CV_32F) - green
    net &= local_mean(lead * (1 - solid)) >= FAINTEST_STAIN
    # A lone fibre or a speck makes a narrow patch, and fat a wide one.
    fat = cv2.morphologyEx(net.view(np.uint8), cv2.MORPH_OPEN, square(side + 2))
    near = cv2.dilate(fat, square(2 * side + 1)) & (green > SHADOW)
    return (
        cv2.morphologyEx(walls & near | stained - artefacts, cv2.MORPH_CLOSE, square(side)) & near
    )
