"""The ops on DTensors."""
