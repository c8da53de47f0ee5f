"""Running stored episodes again. `verify --replay`, `replay` and videos all go through here."""
