"""Trained policies read from files."""
