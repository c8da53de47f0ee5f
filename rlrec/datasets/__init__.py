"""The format: reading datasets, and writing them safely."""
