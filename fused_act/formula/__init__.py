"""A PyTorch function, traced to a small graph with its derivative, and the table that lowers it."""
