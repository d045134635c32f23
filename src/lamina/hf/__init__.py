"""The transformers back end: any of its causal models, on Lamina's cache, loop and linear kernels."""
