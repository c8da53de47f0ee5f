"""`replay`, which records a dataset's episodes again with other cameras or wrappers."""
