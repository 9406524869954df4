"""The ops that fuse an activation with the matmuls around it, for any formula."""
