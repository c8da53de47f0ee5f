"""`pad`: a dataset as one batch of rows of equal length."""
