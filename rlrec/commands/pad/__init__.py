"""`pad`, which writes a dataset as a batch of rows of equal length."""
