"""The stages in order: features, runs, results."""
