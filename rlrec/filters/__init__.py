"""Filters change what is stored. They see spaces and values, never an environment."""
