"""The local web server, and the page in which episodes are looked at and played."""
