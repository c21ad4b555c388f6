"""What every library that reads slides is made to look like."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile

from milbench.errors import SlideError

# How glass comes out when one colour space is taken for the other.
MISREAD_GLASS = {
    ("magenta", "RGB", "YCbCr"): ((245, 112, 245), (255, 132, 255)),
    ("salmon", "YCbCr", "RGB"): ((215, 125, 125), (255, 131, 131)),
}

ReadSquare = Callable[[int, int], np.ndarray]
"""RGB from a level-0 corner (x, y), white where nothing was scanned. Threads may share one."""


class DamagedRegion(SlideError):
    """A part of a slide cannot be decoded. The rest may be sound."""

    @classmethod
    def near(cls, x: int, y: int, cause: object) -> "DamagedRegion":
        return cls(f"the slide is damaged near ({x}, {y}): {cause}. Copy or scan it again.")


class Level(NamedTuple):
    width: int
    height: int
    downsample: float


class Backend(ABC):
    levels: list[Level]
    """The finest first."""
    mpp: tuple[float, float] = (0.0, 0.0)
    objective: float = 0.0
    bounds: tuple[int, int, int, int] | None = None
    """The scanned area's left, top, width and height, if it is not the whole canvas."""
    sequential: bool = False
    """Whether pixels are stored in whole rows, so that reading is quick only from top to bottom."""
    stretch: tuple[float, float] = (1.0, 1.0)
    """Level-0 pixels per pixel of the file, across and down."""
    corrections: Mapping[str, float] = MappingProxyType({})
    """What is read otherwise than the file has it, and from which downsample on."""

    @abstractmethod
    def reader(self, level: int, span: int) -> ReadSquare:
        """Of squares whose side is `span` pixels of that level."""

    @abstractmethod
    def icc_profile(self) -> bytes | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def page(self, level: int) -> tifffile.TiffPage | None:
        """The TIFF page that holds a level as a plain grid, if one does."""
        return None


def white(span: int) -> np.ndarray:
    return np.full((span, span, 3), 255, np.uint8)


def paste(canvas: np.ndarray, pixels: np.ndarray, x: int, y: int) -> None:
    """Copy what fits of `pixels`, whose corner lies at (x, y) of the canvas."""
    target = canvas[max(y, 0) : max(y + len(pixels), 0), max(x, 0) : max(x + pixels.shape[1], 0)]
    target[:] = pixels[max(-y, 0) :, max(-x, 0) :][: len(target), : target.shape[1]]


def extra(module: str, requirement: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SlideError(
            f"{path.name} is read by {module}. Install it: pip install '{requirement}'."
        ) from error


def not_brightfield(path: Path, evidence: str) -> SlideError:
    return SlideError(
        f"{path.name} is a fluorescence or greyscale image ({evidence}). Only brightfield slides "
        "in colour can be tiled: leave it out, or embed it elsewhere and give its `features`."
    )


def check_colour_space(path: Path, pixels: np.ndarray) -> None:
    """Converters that copy JPEG tiles may mislabel them, also where that cannot be set right."""
    for (colour, true, label), bounds in MISREAD_GLASS.items():
        if cv2.countNonZero(cv2.inRange(pixels, *np.array(bounds))) > 0.1 * pixels[..., 0].size:
            raise SlideError(
                f"{path.name} comes out {colour}, because its tiles are {true} and are labelled "
                f"{label}. Use the scanner's own file, or set its PhotometricInterpretation to "
                f"{true}."
            )


def cut_short(path: Path) -> SlideError:
    return SlideError(
        f"{path.name} ends early, after {path.stat().st_size:,} bytes, as a half-copied file does. "
        "Copy it again."
    )


def check_not_empty(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:
        raise SlideError(f"{path.name} is empty (0 bytes). Copy it again.")


def on_white(rgba: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """What was never scanned is transparent, and would otherwise come out black."""
    rgb, alpha = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgba, 3)
    if alpha.min() == 255:
        return rgb
    alpha = cv2.merge([alpha] * 3)
    if premultiplied:
        return cv2.add(rgb, 255 - alpha)
    return 255 - cv2.multiply(255 - rgb, alpha, scale=1 / 255)
