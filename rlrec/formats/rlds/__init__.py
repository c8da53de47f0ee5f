"""RLDS: episodes of steps in a TensorFlow Datasets folder, or in envlogger's files."""
