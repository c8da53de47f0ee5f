"""The public Python function behind each command."""
