"""Batched simulators: making one, reading its batches, and an adapter for each kind."""
