"""The format, and reading it: the manifest, the journal, views and samplers."""
