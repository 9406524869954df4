"""Measures fused_act beside eager PyTorch, torch.compile, Liger and the bandwidth limit."""
