"""The Python side of the C++ registry: it answers the registry's misses with data."""
