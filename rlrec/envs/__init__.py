"""Making environments from plain settings."""
