"""The CUDA back end: PyTorch's GPU ops on the tensor cores, and CUDA graphs."""
