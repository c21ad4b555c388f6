"""Tells tissue from glass in a small overview of a slide."""

import cv2
import numpy as np

from milbench.slides.glass import MIN_CHROMA, Balanced, balance, could_be_glass, darkest_channel
from milbench.slides.morphology import share_of_parts, square, within

GAP_PIXELS = 3
DARK = 30
PALEST_STAIN = 245
LEVEL = 4  # grey levels between neighbours
SOME = 0.02


def tissue_mask(overview: np.ndarray | Balanced) -> np.ndarray:
    """1 on what is stained and 0 elsewhere, for an RGB image."""
    overview = balance(overview)
    red, green, blue = cv2.split(overview.image)
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    # A faint counterstain is nearly grey, but it is bluish, and grainy as no shadow is.
    bluish = cv2.subtract(cv2.blur(blue, (3, 3)), cv2.blur(green, (3, 3))) >= MIN_CHROMA // 2
    faint = bluish & (green < PALEST_STAIN) & (overview.smooth == 0)
    mask = (((chroma >= MIN_CHROMA) | faint) & overview.scanned).view(np.uint8)
    if cv2.countNonZero(mask & overview.smooth) > SOME * mask.size:
        mask &= 1 - _uneven_tint(overview, mask)
    return cv2.morphologyEx(mask, cv2.MORPH_CLOSE, square(GAP_PIXELS))


def _uneven_tint(overview: Balanced, coloured: np.ndarray) -> np.ndarray:
    """What is pale, and passes into bare glass without any edge, is glass too."""
    steps = cv2.morphologyEx(cv2.blur(overview.image, (3, 3)), cv2.MORPH_GRADIENT, square(3))
    level = within(steps, ((0, 0, 0), (LEVEL,) * 3)) & overview.smooth
    level &= could_be_glass(overview.image)
    glass = (share_of_parts(level, 1 - coloured) > SOME).view(np.uint8)
    return cv2.dilate(glass, square(5))


def is_dark_field(overview: np.ndarray) -> bool:
    """Whether there is light, but nearly none that came through glass or stain, which pass some
    of every colour. That tells fluorescence from tissue whose background was painted black."""
    sample = overview[::2, ::2]
    darkest, brightest = darkest_channel(sample), sample.max(2)
    ground, lit = darkest[brightest <= DARK], darkest[(brightest > DARK) & (darkest < 255)]
    if not 0 < lit.size < 4 * ground.size:
        return False
    return bool(np.mean(lit > np.median(ground) + DARK / 2) < 0.25)


def green_mask(overview: np.ndarray, threshold: int | None) -> np.ndarray:
    """Tissue is where green is below a threshold, by default Otsu's, and the pixel is not black."""
    green = cv2.extractChannel(overview, 1)
    lit = cv2.inRange(overview, np.zeros(3), np.zeros(3)) == 0
    if threshold is None:
        scanned = green[lit & (darkest_channel(overview) < 255)]
        threshold = int(cv2.threshold(scanned, 0, 1, cv2.THRESH_OTSU)[0]) + 1 if scanned.size else 0
    return (lit & (green < threshold)).astype(np.uint8)


def split_fragments(enough: np.ndarray, cells: int) -> np.ndarray:
    """The nearest grid tile, as (row, column), for each fragment that the grid cuts so that no
    part is enough. `enough` says at which corners, on the grid or off it, a tile would be."""
    grid = enough[::cells, ::cells]
    centres = cv2.connectedComponentsWithStats(enough.view(np.uint8))[3][1:, ::-1] / cells
    nearest = np.minimum(centres.round().astype(int), np.subtract(grid.shape, 1))
    served = cv2.dilate(grid.astype(np.uint8), np.ones((3, 3), np.uint8))
    return nearest[served[nearest[:, 0], nearest[:, 1]] == 0]


def entropy(grey: np.ndarray) -> float:
    """In bits, of the histogram. Blur and bare glass have little."""
    shares = np.bincount(grey.ravel()) / grey.size
    return float(-(shares[shares > 0] * np.log2(shares[shares > 0])).sum())
