"""The journal, in which episodes are committed until their dataset is written."""
