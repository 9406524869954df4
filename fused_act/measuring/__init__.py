"""Measures the library on the user's own model and device."""
