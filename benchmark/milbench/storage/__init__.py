"""The output folder: its layout, content keys, and writes that are whole or absent."""

from milbench.storage.digests import Digests
from milbench.storage.folder import OutputFolder, safe_name
from milbench.storage.keys import content_key, file_digest, keyed, parts_of, size_of
from milbench.storage.ownership import is_ours, refuse_foreign, refuse_url
from milbench.storage.writing import atomic, intact, sealed, write_text

__all__ = [
    "Digests",
    "OutputFolder",
    "atomic",
    "content_key",
    "file_digest",
    "intact",
    "is_ours",
    "keyed",
    "parts_of",
    "refuse_foreign",
    "refuse_url",
    "safe_name",
    "sealed",
    "size_of",
    "write_text",
]
