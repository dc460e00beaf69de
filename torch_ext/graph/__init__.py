"""How the ops meet the rest of PyTorch: torch.compile, the override, DTensor and jagged tensors."""
