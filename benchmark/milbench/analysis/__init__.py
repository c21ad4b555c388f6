"""Statistics: pure functions on polars frames."""
