"""The Hopper GEMM. ``kernel`` says how its parts work together."""
