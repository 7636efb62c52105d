"""Running PyTorch's modules, exported programs and `torch.compile` graphs on its own tensors."""
