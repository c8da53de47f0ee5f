"""What the imports share."""
