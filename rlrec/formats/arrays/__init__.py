"""The import of files of named arrays: HDF5, npz, Zarr, pickles and tables."""
