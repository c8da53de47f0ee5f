"""Stepping single environments, one or several side by side."""
