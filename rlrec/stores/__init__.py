"""Named arrays in HDF5 and Zarr. Stores know no spaces and no episodes."""
