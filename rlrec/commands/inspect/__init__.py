"""`inspect`, which describes a dataset as a summary, a web page, a card or a video."""
