"""Datasets that other tools wrote, as rlrec datasets."""
