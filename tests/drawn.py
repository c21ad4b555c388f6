"""A grid of tiles, and regions drawn on it."""

import numpy as np

from milbench.slides.tiling import Tiles

GRID = np.mgrid[0:800:100, 0:1000:100].reshape(2, -1).T[:, ::-1]
TILES = Tiles(GRID, 100, 100, 0.5, (1000, 800))
OUTER, HOLE, OTHER = (150, 100, 650, 500), (300, 200, 400, 350), (700, 600, 900, 700)


def ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def overlap(box, coords=GRID):
    sides = np.minimum(coords + 100, box[2:]) - np.maximum(coords, box[:2])
    return sides.clip(0).prod(1) / 100**2


def feature(name, *polygons):
    return {
        "type": "Feature",
        "geometry": {"type": "MultiPolygon", "coordinates": polygons},
        "properties": {"classification": {"name": name}},
    }


def aperio(*layers):
    def region(points, attributes):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"

    body = "".join(
        f'<Annotation Name="{name}"><Regions>{"".join(region(*r) for r in regions)}'
        "</Regions></Annotation>"
        for name, *regions in layers
    )
    return f"<Annotations>{body}</Annotations>"
