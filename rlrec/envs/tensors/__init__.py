"""Simulators that take and give PyTorch tensors. Importing a module here imports PyTorch."""
