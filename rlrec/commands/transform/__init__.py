"""`transform`, which changes a dataset's columns with a function of each episode."""
