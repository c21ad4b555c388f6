"""The experiments whose results docs/methods.md gives."""
