"""The Python side of each native kernel: it checks every shape and index, and adds the call to the tape."""

from lamina.backends.cpu.kernels import (
    attention,
    collective,
    compression,
    elementwise,
    hyper_connections,
    linear,
    moe,
    quantization,
    recurrent,
    sampling,
)
