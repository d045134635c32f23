"""The CPU back end: native kernels (csrc/), and tapes that replay a step's kernels without Python."""
