"""robomimic's HDF5 files, and those like them."""
