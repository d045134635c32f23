"""The GPU's own kernels, in Triton. That may be absent: only `selection` can be imported without it."""
