"""How a step runs: on the reference ops, on the kernels op by op, or as a recorded tape."""

from lamina.runners.feeds import Feed, StepShape
from lamina.runners.runner import Runner

__all__ = ["Feed", "Runner", "StepShape"]
