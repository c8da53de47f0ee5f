"""Datasets in the layouts that trainers read."""
