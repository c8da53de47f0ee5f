"""Seeded minibatches, straight from a dataset."""
