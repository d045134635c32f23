"""How a step runs: on the reference ops, on the kernels op by op, or as a recorded tape."""

from lamina.runner.feeds import GraphKey, ScheduledSequence
from lamina.runner.runner import ModelRunner

__all__ = ["GraphKey", "ModelRunner", "ScheduledSequence"]
