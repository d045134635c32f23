"""A module for each kind of op: its Triton kernels, and the Python that launches them. Importing it registers them.

Kernels take activations in any float dtype and compute in float32. Only the operands of `tl.dot` are narrower.

Their arguments come in named tuples. A tensor that is None compiles its code away. A whole tuple that may be absent has
a flag as well, because Triton 3.6 cannot compare one that holds a None with None.
"""

from lamina.backends.triton.kernels import (
    attention,
    compression,
    convolution,
    epilogue,
    hyper_connections,
    linear,
    linear_attention,
    moe,
    norm,
    pointwise,
    rope,
    router,
    sampling,
)
