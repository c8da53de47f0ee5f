"""`view`, which shows a dataset in the browser and keeps what a person decides about it."""
