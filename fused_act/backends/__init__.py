"""The back ends that run a formula over tensors, and the choice among them."""
