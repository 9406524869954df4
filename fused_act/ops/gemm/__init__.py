"""The ops that fuse an activation with the matrix products around it, for any formula."""
