"""Observations, actions and infos as flat columns, and back. No files."""
