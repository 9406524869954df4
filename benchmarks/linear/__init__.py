"""Benchmarks of the linear ops and of the CuTe back end."""
