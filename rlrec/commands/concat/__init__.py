"""`concat`: datasets joined end to end."""
