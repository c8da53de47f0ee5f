"""What `inspect` works out from the steps: statistics, a page and a video."""
