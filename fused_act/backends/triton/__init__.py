"""The Triton back end. Nothing imports it before the first call on a GPU."""
