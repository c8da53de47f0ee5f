"""`transform`: a dataset with the columns that a function gives for each episode."""
