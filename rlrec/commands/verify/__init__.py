"""`verify`, which checks that a dataset is intact, replays, and meets the user's thresholds."""
