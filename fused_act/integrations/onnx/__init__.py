"""Replaces an op with plain PyTorch code while ``torch.onnx.export`` runs, and only then."""
