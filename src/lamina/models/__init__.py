"""One file for each `model_type`, whose `FAMILY` takes a config and has a `build(weights)` that returns the model.

A definition calls ops, and never names a device or a mode.
"""
