"""How the ops meet the rest of PyTorch: torch.compile, overriding torch's own, and DTensor."""
