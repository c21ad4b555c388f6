"""Finds the colour of a slide's bare glass, and takes that tint out of its overview."""

from dataclasses import dataclass

import cv2
import numpy as np

from milbench.slides.morphology import square, within

# Stain has colour; glass, shadows and black borders have none. A fixed bound keeps pale and
# frame-filling tissue, which a threshold fitted to each slide would cut in two.
MIN_CHROMA = 14
SMOOTH = 1.5  # mean grey levels between a pixel and its neighbours' median
CLEAR_GLASS, DIMMEST_GLASS, WHITE = 190, 110, 250
# The least that a tint's darkest channel is of its brightest. Stains absorb green most.
PALEST_STAIN, STRONGEST_TINT = 0.7, 0.5
LEAST_GLASS = 0.02
SAME_COLOUR = 10
STRIDE = 4


@dataclass(frozen=True)
class Balanced:
    """An overview in which glass is white."""

    image: np.ndarray
    smooth: np.ndarray
    """1 where there is no grain. A clean edge has none."""
    scanned: np.ndarray
    """False at the pure white that the reader puts where nothing was scanned."""


def balance(overview: np.ndarray | Balanced) -> Balanced:
    if isinstance(overview, Balanced):
        return overview
    smooth = (grain(cv2.extractChannel(overview, 1)) < 10 * SMOOTH).view(np.uint8)
    glass = _glass_colour(overview[::STRIDE, ::STRIDE], smooth[::STRIDE, ::STRIDE] > 0)
    image = cv2.transform(overview, np.diag(255 / glass))
    return Balanced(image, smooth, darkest_channel(overview) < 255)


def grain(image: np.ndarray) -> np.ndarray:
    """In tenths of a grey level, how far pixels are from their neighbours' median."""
    return cv2.blur(
        cv2.convertScaleAbs(cv2.absdiff(image, cv2.medianBlur(image, 3)), alpha=10), (5, 5)
    )


def darkest_channel(image: np.ndarray) -> np.ndarray:
    return np.minimum(np.minimum(image[..., 0], image[..., 1]), image[..., 2])


def could_be_glass(colours: np.ndarray) -> np.ndarray:
    """For RGB along the last axis."""
    darkest = darkest_channel(colours)
    brightest = np.maximum(np.maximum(colours[..., 0], colours[..., 1]), colours[..., 2])
    least = np.where(colours[..., 1] == darkest, PALEST_STAIN, STRONGEST_TINT)
    return (darkest >= least * brightest) & (brightest >= DIMMEST_GLASS)


def _glass_colour(sample: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """That of the brightest pixels, unless they are stained too."""
    darkest = darkest_channel(sample)
    scanned, colour = darkest < 255, np.full(3, 255.0)
    if not scanned.any():
        return colour
    brightest = scanned & (darkest >= np.percentile(darkest[scanned], 90))
    red, green, blue = found = np.median(sample[brightest], axis=0)
    # A tint of yellow or blue is no stain's, so it needs no further proof.
    if found.min() >= CLEAR_GLASS and min(red, blue) - green < MIN_CHROMA / 2:
        colour = found
    tint = _tint(sample, darkest, smooth) if colour.min() >= WHITE else None
    return colour if tint is None else tint


def _tint(sample: np.ndarray, darkest: np.ndarray, smooth: np.ndarray) -> np.ndarray | None:
    """Tinted glass may have the colour of pale tissue. But it has no grain, and since all light
    passes through it, nothing is brighter, save the white around what was scanned."""
    white = darkest >= WHITE
    bare = smooth & ~white & could_be_glass(sample)
    if not bare.any():
        return None
    bare &= darkest >= np.percentile(darkest[bare], 90) - SAME_COLOUR
    colour = np.median(sample[bare], axis=0)
    brighter = ~white & (darkest > colour.min() + 2 * SAME_COLOUR)
    clear = np.ptp(colour) < MIN_CHROMA / 2 and colour.min() >= CLEAR_GLASS
    if clear or bare.sum() < LEAST_GLASS * (~white).sum():
        return None
    alike = within(sample, (tuple(colour - SAME_COLOUR / 2), tuple(colour + SAME_COLOUR / 2))) > 0
    if brighter.sum() > LEAST_GLASS * (~white).sum() or 2 * smooth[alike].sum() <= alike.sum():
        return None
    if white.mean() > LEAST_GLASS:
        # The white is itself the glass, unless the tint lies between it and something darker.
        near = cv2.dilate(white.view(np.uint8), square(3))
        rim = cv2.dilate(near, square(3)) > near
        darker = ~smooth & (sample < colour - SAME_COLOUR).any(2)
        if darker.sum() < LEAST_GLASS * bare.sum() or 2 * bare[rim].sum() <= rim.sum():
            return None
    return colour
