"""Running PyTorch's modules, exported programs and `torch.compile` graphs on its own tensors."""

from nnopt.importers.pytorch.library import require

require("torch")  # An old release would otherwise fail somewhere in these modules.
