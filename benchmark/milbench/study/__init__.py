"""The study file: its schema, its loading, and its expansion into runs."""
