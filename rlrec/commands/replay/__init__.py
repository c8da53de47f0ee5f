"""`replay`: a dataset's seeds and actions, run again with other cameras or wrappers."""
