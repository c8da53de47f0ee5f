"""The step loop, and the path from its steps to committed episodes."""
