"""Stepping a vector environment, which runs all its sub-environments in one call."""
