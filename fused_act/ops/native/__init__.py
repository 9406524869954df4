"""The optional C++ registry, whose source is in ``csrc_registry``."""
