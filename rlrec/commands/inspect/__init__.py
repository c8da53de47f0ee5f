"""`inspect`: what a dataset holds, as a summary, a web page or a video."""
