"""Connects every op to the other parts of PyTorch, and to the C++ registry."""
