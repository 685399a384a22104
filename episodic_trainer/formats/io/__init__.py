"""Reading JSON, HDF5, Arrow, images and pickles within limits, for any format."""
