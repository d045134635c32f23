"""The Python side of each native kernel: it checks every shape and index, and adds the call to the tape."""

from lamina.backends.cpu.kernels import attention, compression, elementwise, linear, moe, quantization, sampling
