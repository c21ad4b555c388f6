"""A slide whose pixels are not square, resampled so that they are."""

import cv2
import numpy as np

from milbench.slides.backend import Backend, Level, ReadSquare


class StretchedBackend(Backend):
    """The canvas is stretched along the coarser axis, to the resolution of the finer."""

    def __init__(self, stored: Backend) -> None:
        self._stored, fine = stored, min(stored.mpp)
        across, down = self.stretch = (stored.mpp[0] / fine, stored.mpp[1] / fine)
        self.mpp, self.objective = (fine, fine), stored.objective
        self.sequential = stored.sequential
        self.corrections = {**stored.corrections, "square pixels": 1.0}
        if stored.bounds:
            left, top, width, height = np.multiply(stored.bounds, self.stretch * 2).tolist()
            self.bounds = (round(left), round(top), round(width), round(height))
        # A stored level is as good as its coarser axis. Only finer views enlarge that axis.
        scales = [1.0, *(level.downsample * max(self.stretch) for level in stored.levels)]
        width, height = stored.levels[0].width * across, stored.levels[0].height * down
        self.levels = [Level(round(width / each), round(height / each), each) for each in scales]

    def reader(self, level: int, span: int) -> ReadSquare:
        source = max(level - 1, 0)
        side = span * self.levels[level].downsample / self._stored.levels[source].downsample
        width, height = (max(1, round(side / each)) for each in self.stretch)
        read_stored = self._stored.reader(source, max(width, height))
        method = cv2.INTER_AREA if level else cv2.INTER_CUBIC

        def read(x: int, y: int) -> np.ndarray:
            pixels = read_stored(round(x / self.stretch[0]), round(y / self.stretch[1]))
            return cv2.resize(pixels[:height, :width], (span, span), interpolation=method)

        return read

    def icc_profile(self) -> bytes | None:
        return self._stored.icc_profile()

    def close(self) -> None:
        self._stored.close()
