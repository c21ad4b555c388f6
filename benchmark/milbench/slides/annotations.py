"""Reads drawn regions from GeoJSON and the XML of Aperio, HALO and ASAP."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from milbench.errors import SlideError, describe

Origin = Literal["canvas", "scan"]
XML_SUFFIXES = (".xml", ".annotations")
SUFFIXES = (".geojson", ".json", *XML_SUFFIXES)
FORMATS = "GeoJSON, or as the XML of Aperio, HALO or ASAP"
UNNAMED = "unclassified"
MAX_BYTES = 2**30
MAX_COORDINATE = 1e8
POINTS_TESTED = 32
# Aperio numbers the types of region, and HALO names them.
RECTANGLES, ELLIPSES = ("1", "rectangle"), ("2", "ellipse")
MARKS = ("3", "4", "5", "ruler", "pin")
NO_RING = np.empty((0, 2))
CAMELYON_HOLES = ("_2", "exclusion")


@dataclass(frozen=True)
class Shape:
    """Rings are (x, y) rows, in level-0 pixels. A point or an open line has no rows."""

    names: frozenset[str]
    ring: np.ndarray
    holes: Sequence[np.ndarray] = ()
    needs_version_2: bool = False
    """Whether it is HALO's or nested. What was stored without such shapes must not be reused."""

    @property
    def has_area(self) -> bool:
        return len(self.ring) > 2


def read_shapes(path: Path) -> tuple[list[Shape], Origin]:
    """All that was drawn, and where the program that writes this format counts from."""
    if path.stat().st_size > MAX_BYTES:
        raise SlideError(f"{path.name} is over 1 GiB. Export the regions without the cells.")
    try:
        shapes, origin = _parse(path)
        return list(shapes), origin
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SyntaxError) as e:
        raise SlideError(
            f"{path.name} cannot be read as regions ({describe(e)}). Export it again as {FORMATS}."
        ) from e


def _parse(path: Path) -> tuple[Iterator[Shape], Origin]:
    if path.suffix.lower() not in XML_SUFFIXES:
        return _geojson(json.loads(path.read_bytes()), frozenset([UNNAMED])), "scan"
    root = ElementTree.parse(path).getroot()
    if root.tag == "ASAP_Annotations":
        _check_dialect(root, "Annotations/Annotation/Coordinates/Coordinate")
        return _asap(root), "canvas"
    if root.tag == "Annotations":
        _check_dialect(root, "Annotation/Regions/Region/Vertices/*")
        return _aperio(root), "scan"
    raise ValueError(f"its root element is <{root.tag}>")


def _check_dialect(root: Element, points: str) -> None:
    """Another program's dialect must not pass for a file without regions."""
    for element in root.iter() if root.find(points) is None else ():
        parts = {each.casefold() for each in (*element.attrib, *(part.tag for part in element))}
        if parts >= {"x", "y"} or not parts.isdisjoint(("points", "coords")):
            raise ValueError(f"it has positions in <{element.tag}>, where none are expected")


def _geojson(node: Any, names: frozenset[str]) -> Iterator[Shape]:
    match node:
        case [*members] | {"features": [*members]} | {"geometries": [*members]}:
            for member in members:
                yield from _geojson(member, names)
        case {"root": dict() as root}:  # QuPath's whole hierarchy
            yield from _geojson(root, names)
        case {"geometry": _} | {"type": "Feature"}:
            geometry, properties = node.get("geometry"), node.get("properties") or {}
            kind = properties.get("classification")
            kinds = kind.get("names") or [kind.get("name")] if isinstance(kind, dict) else [kind]
            # QuPath shows a derived class as "Tumor: Positive".
            own = _names(*kinds, ": ".join(map(str, kinds)) if len(kinds) > 1 else None)
            own = own or _names(*(properties.get(key) for key in ("name", "label", "class")))
            yield from _geojson(geometry, own or names)
            # An object lies within its parent, whose class it takes unless it has its own.
            children = properties.get("childObjects") or node.get("childObjects")
            if children is None and "objectType" in properties:
                children = properties.get("children")
            for shape in _geojson(children, own if own and geometry else names):
                yield replace(shape, needs_version_2=True)
        case {"type": "Polygon" | "MultiPolygon" as kind, "coordinates": parts}:
            for ring, *holes in filter(None, [parts] if kind == "Polygon" else parts):
                yield Shape(names, _ring(ring), [_ring(hole) for hole in holes if len(hole) > 2])
        case {"type": "LineString", "coordinates": line} if line[0] == line[-1]:
            yield Shape(names, _ring(line))
        case {"type": "Point" | "MultiPoint" | "LineString" | "MultiLineString"}:
            yield Shape(names, NO_RING)
        case None:
            pass
        case _:
            raise ValueError("it holds something that is no feature or geometry")


def _aperio(root: Element) -> Iterator[Shape]:
    for layer in root.iterfind("Annotation"):
        regions = layer.findall("Regions/Region")
        holes = [_aperio_ring(region) for region in regions if region.get("NegativeROA") == "1"]
        for region in regions:
            if region.get("NegativeROA") != "1":
                labels = [layer.get("Name"), region.get("Text")]
                labels += [a.get("Value") for a in region.iterfind("Attributes/Attribute")]
                for attribute in layer.iterfind("Attributes/Attribute"):
                    labels.append(attribute.get("Value") or attribute.get("Name"))
                names = _names(*labels) - {"Description"} or _names(f"layer {layer.get('Id')}")
                shape = _with_holes(names, _aperio_ring(region), holes)
                yield replace(shape, needs_version_2=region.find("Vertices/V") is not None)


def _aperio_ring(region: Element) -> np.ndarray:
    if (kind := region.get("Type", "").casefold()) in MARKS:
        return NO_RING
    points = _points(region.findall("Vertices/*"))
    if kind in ELLIPSES and len(points) in (2, 4):  # the corners of its box
        low, high, angles = points.min(0), points.max(0), np.linspace(0, 2 * np.pi, 180)
        return (low + high + (high - low) * np.stack([np.cos(angles), np.sin(angles)], 1)) / 2
    if kind in RECTANGLES and len(points) == 2:
        (left, top), (right, bottom) = points
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    return points


def _asap(root: Element) -> Iterator[Shape]:
    drawn = []
    for annotation in root.iterfind("Annotations/Annotation"):
        closed = annotation.get("Type", "Polygon") in ("Polygon", "Rectangle", "Spline")
        points = annotation.findall("Coordinates/Coordinate") if closed else []
        points.sort(key=lambda point: int(point.get("Order", 0)))
        group = annotation.get("PartOfGroup", "None")
        drawn.append((UNNAMED if group == "None" else group, _points(points)))
    for group, ring in drawn:
        # ASAP has no holes. CAMELYON16 and 17 draw them in groups of their own.
        cut = (*CAMELYON_HOLES, "normal") if group.casefold() == "metastases" else CAMELYON_HOLES
        if group.casefold() not in CAMELYON_HOLES:
            holes = [other for name, other in drawn if name.casefold() in cut]
            yield _with_holes(_names(group), ring, holes)


def _with_holes(names: frozenset[str], ring: np.ndarray, holes: list[np.ndarray]) -> Shape:
    """A hole around the ring belongs to another region, in which this one is an island."""
    area, points = _area(ring), ring[:: len(ring) // POINTS_TESTED + 1]

    def surrounds(hole: np.ndarray) -> bool:
        contour = hole.astype(np.float32)
        inside = [cv2.pointPolygonTest(contour, point, False) >= 0 for point in points.tolist()]
        return sum(inside) > 0.9 * len(inside)  # a hand may stray

    own = [h for h in holes if (size := _area(h)) and (size < area or not surrounds(h))]
    return Shape(names, ring, own)


def _area(ring: np.ndarray) -> float:
    return cv2.contourArea(ring.astype(np.float32)) if len(ring) > 2 else 0


def _names(*labels: object) -> frozenset[str]:
    return frozenset(str(label).strip() for label in labels if label is not None) - {""}


def _points(elements: list[Element]) -> np.ndarray:
    # These programs write decimal commas in some locales.
    return _ring([[each.attrib[axis].replace(",", ".") for axis in "XY"] for each in elements])


def _ring(points: list[Any]) -> np.ndarray:
    ring = np.array([(float(x), float(y)) for x, y, *_ in points]).reshape(-1, 2)
    if not (np.abs(ring) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    return ring
