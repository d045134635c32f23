"""A module for each kind of op: its Triton kernels, and the Python that launches them. Importing it registers them.

Kernels take activations in any float dtype and compute in float32. Only the operands of `tl.dot` are narrower.
"""

from lamina.backends.triton.kernels import (
    attention,
    compression,
    epilogue,
    hyper_connections,
    linear,
    moe,
    norm,
    pointwise,
    rope,
    router,
    sampling,
)
