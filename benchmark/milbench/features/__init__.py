"""Encoders, the embedding loop, and the files that hold features."""
