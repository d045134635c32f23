"""Runs a model's steps on a back end: input buffers, and the cache of captured graphs."""

from lamina.runner.inputs import GraphKey, InputBuffers, ScheduledSequence
from lamina.runner.model_runner import ModelRunner

__all__ = ["GraphKey", "InputBuffers", "ModelRunner", "ScheduledSequence"]
