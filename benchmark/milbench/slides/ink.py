"""Tells green, blue and red pen from stains and blood of the same colours.

Ink lies on the coverslip, above the focal plane. On glass it has little grain. On tissue it can
only darken, and it hides the grain of the colour that it absorbs. A stain has the tissue's grain.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from milbench.slides.glass import SMOOTH, Balanced, grain
from milbench.slides.morphology import opened, pixels, spread, square, touching, widened, within

# Hues are OpenCV's, in steps of 2°; saturations and values run to 255.
COOL_CORES = (((40, 70, 30), (100, 255, 255)), ((100, 160, 50), (119, 255, 255)))
COOL = ((35, 10, 0), (122, 255, 255))
RED_CORES = (((168, 70, 60), (180, 255, 255)), ((0, 70, 60), (10, 255, 255)))
MAGENTA_CORE = ((140, 130, 60), (168, 255, 255))  # stronger than eosin, whose hue it has
REDDISH = (((135, 10, 0), (180, 255, 255)), ((0, 10, 0), (14, 255, 255)))
STAIN_SHARE = 0.25
STREAKY = 3.5  # grey levels of grain that a stroke may have; red tissue has 4 to 15
VEILED, DARKENED = 0.5, 0.78  # the most that ink leaves of the tissue's grain, and of its light
PEN_SATURATION = 205
SOME_GLASS, MOSTLY_GLASS = 0.3, 0.6
STROKE = 4  # lengths per width
# In microns:
THINNEST_STROKE, RIM, BLUR, HALO, FADING = 25, 30, 60, 150, 400


@dataclass(frozen=True)
class Patch:
    """A connected part of a mask, in a window that also holds its surroundings."""

    window: tuple[slice, slice]
    inside: np.ndarray
    around: np.ndarray
    """A ring beyond the blur of its edge."""

    def share_around(self, mask: np.ndarray) -> float:
        return float(mask[self.window][self.around].sum() / max(1, self.around.sum()))

    def median(self, image: np.ndarray) -> np.ndarray:
        return np.median(image[self.window][self.inside], axis=0)

    @property
    def is_stroke(self) -> bool:
        padded = np.pad(self.inside, 1).view(np.uint8)
        width = 2 * cv2.distanceTransform(padded, cv2.DIST_L2, 3).max()
        return bool(self.inside.sum() >= STROKE * width**2)


def cool_ink(overview: Balanced, hsv: np.ndarray, tissue: np.ndarray, mpp: float) -> np.ndarray:
    """Green and blue, as are trichrome, Alcian blue and some counterstains."""
    cores = opened(within(hsv, *COOL_CORES), THINNEST_STROKE, mpp)
    if not cores.any():
        return cores
    cool, smooth, grains = within(hsv, COOL) & tissue, overview.smooth, grain(overview.image)
    cool_stain = np.count_nonzero(cool > smooth) > STAIN_SHARE * np.count_nonzero(tissue)
    other = tissue > cool
    usual = np.median(grains[other], axis=0).max() if other.any() and not cool_stain else 0
    glass, ink = 1 - tissue, np.zeros_like(cores)
    for patch in _patches(touching(cores, smooth) if cool_stain else cores, mpp):
        red_grain, green_grain, _ = patch.median(grains)
        beneath = overview.image[patch.window][patch.around & other[patch.window]]
        on_glass = patch.share_around(glass) >= SOME_GLASS
        if green_grain < 10 * SMOOTH and (on_glass or patch.median(hsv)[1] >= PEN_SATURATION):
            is_ink = True
        elif red_grain >= VEILED * usual:
            is_ink = False
        elif on_glass and red_grain < 10 * STREAKY and patch.is_stroke:
            is_ink = True
        else:
            light = DARKENED * np.median(beneath, axis=0) if len(beneath) else 0
            is_ink = bool((patch.median(overview.image) < light).all())
        ink[patch.window] |= patch.inside & is_ink
    if cool_stain:
        return widened(ink, RIM, mpp)
    cool &= 1 - (cores - ink)
    return spread(ink, cool, FADING, mpp) | touching(cool & smooth | ink, ink)


def red_ink(overview: Balanced, hsv: np.ndarray, tissue: np.ndarray, mpp: float) -> np.ndarray:
    """On glass only. Blood and eosin have grain, or else lie in pools within tissue."""
    cores = opened(within(hsv, *RED_CORES, MAGENTA_CORE), THINNEST_STROKE, mpp)
    if not cores.any():
        return cores
    red, green, blue = cv2.split(grain(overview.image))
    even = (cv2.max(cv2.max(red, green), blue) < 10 * STREAKY).view(np.uint8)
    fading = within(hsv, *REDDISH) & even
    glass, ink = overview.smooth > tissue, np.zeros_like(cores)  # which fat is not

    if (plain := opened(cores & even, THINNEST_STROKE, mpp)).any():
        # A stroke is judged with its paler parts.
        for patch in _patches(spread(plain, opened(fading, THINNEST_STROKE, mpp), HALO, mpp), mpp):
            beside = patch.share_around(glass)
            if beside >= MOSTLY_GLASS or (beside >= SOME_GLASS and patch.is_stroke):
                ink[patch.window] |= patch.inside
        ink &= plain
    # Ink that dried unevenly still passes red evenly, which nuclei do not.
    strong = cv2.blur(cv2.extractChannel(hsv, 1), (5, 5)) >= MAGENTA_CORE[0][1]
    mottled = cores & strong & (red < green // 2)
    if (mottled := opened(mottled, BLUR, mpp)).any():
        for patch in _patches(spread(mottled, cores, BLUR, mpp), mpp):
            alike = patch.median(mottled) and patch.share_around(glass) >= MOSTLY_GLASS
            ink[patch.window] |= patch.inside & bool(alike and patch.is_stroke)
    if not ink.any():
        return ink
    tails = fading & overview.smooth & widened(glass.view(np.uint8), HALO, mpp)
    return spread(ink, fading, FADING, mpp) | touching(tails | ink, ink)


def _patches(mask: np.ndarray, mpp: float) -> Iterator[Patch]:
    _, parts, boxes, _ = cv2.connectedComponentsWithStats(mask)
    near, far = pixels(BLUR, mpp), pixels(BLUR, mpp) + pixels(HALO - BLUR, mpp)
    for label, (left, top, width, height, _) in enumerate(boxes[1:].tolist(), 1):
        window = np.s_[
            max(top - far, 0) : top + height + far, max(left - far, 0) : left + width + far
        ]
        inside = parts[window] == label
        inner, outer = (cv2.dilate(inside.view(np.uint8), square(2 * r + 1)) for r in (near, far))
        yield Patch(window, inside, outer > inner)
