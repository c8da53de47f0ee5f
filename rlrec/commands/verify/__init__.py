"""`verify`: whether a dataset is whole, true to its environment, and good enough."""
