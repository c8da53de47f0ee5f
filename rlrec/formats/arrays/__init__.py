"""From arrays by name to the columns of a dataset: what each row is, and where episodes end."""
