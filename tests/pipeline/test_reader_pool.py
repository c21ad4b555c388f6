"""The processes that read tiles for a GPU, against reading in this one."""

from contextlib import closing

import numpy as np
import pytest

from milbench.errors import SlideError
from milbench.pipeline.workers import reader_pool
from milbench.pipeline.workers.reading import read_remotely
from milbench.slides.synthetic import paint_slide, write_slide
from milbench.slides.tiling import Tiles


def test_it_reads_in_order_and_outlives_a_bad_slide(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_pool, "PART_BYTES", 4 * 3 * 32**2)  # so that slots are used again
    write_slide(
        path := tmp_path / "a.svs", paint_slide(512, 0.5, True, np.random.default_rng(0)), 0.5
    )
    corners = np.random.default_rng(0).integers(0, 448, (61, 2))
    settings = Tiles(corners[:0], 64, 32, 1.0), False, None
    with closing(reader_pool.ReaderPool(2)) as pool:
        with pytest.raises(SlideError, match=r"gone\.svs"):
            list(pool.read(tmp_path / "gone.svs", settings, corners))
        parts = [pixels.copy() for pixels, _ in pool.read(path, settings, corners)]
    np.testing.assert_array_equal(np.concatenate(parts), read_remotely(path, settings, corners)[0])
