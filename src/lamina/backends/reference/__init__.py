"""The reference back end: every op on its PyTorch reference, eagerly or through a compiler."""
