"""One file for each `model_type`, whose `FAMILY` takes a config and has a `build(weights)` that returns the model.

It may name the `sizes` in its config that must be positive, and the `per_layer_fields` that it reads by layer.
A definition calls ops, and never names a device or a mode.
"""
