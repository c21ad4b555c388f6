"""Label tables, the files they refer to, patients and splits."""
