"""The passes for mixtures of experts, whose weights are stacks of matrices in grouped matmuls."""
