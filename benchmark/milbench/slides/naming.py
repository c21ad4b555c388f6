"""What a file's name says of a slide. It imports no reader."""

from pathlib import Path

SCANNER_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".qptiff", ".svs", ".ndpi"),
    *(".vms", ".vmu", ".scn", ".mrxs", ".bif", ".svslide", ".avs", ".czi", ".vsi"),
)
# Slides that no reader here opens. Other tools' features of them can still be used.
UNREAD_SUFFIXES = (
    *(".kfb", ".kfbf", ".sdpc", ".isyntax", ".i2syntax", ".tmap", ".mds", ".mdsx", ".tron", ".zyp"),
    *(".ibl", ".dyqx", ".dmetrix", ".rts", ".vsf", ".nd2", ".lif", ".oir", ".zvi", ".jp2", ".bmp"),
    *(".ome.zarr", ".zarr"),
)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def companion_folder(path: Path) -> str | None:
    """MIRAX and Olympus slides keep their pixels in a folder beside the file that names them."""
    return {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(path.suffix.lower())
