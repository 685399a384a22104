"""What any format needs: folders, JSON, HDF5, Arrow, images and pickles within limits, and messages."""
