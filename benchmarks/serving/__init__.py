"""What serving and MoE stacks fuse around the activation: FP8, a bias and router weights."""
