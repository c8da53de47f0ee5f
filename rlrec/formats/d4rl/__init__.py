"""D4RL's flat files, and its normalised score."""
