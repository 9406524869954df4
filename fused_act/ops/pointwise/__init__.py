"""The forward and the backward op that each formula gets."""
