"""One file per `model_type`. Its `FAMILY` takes a config, and has a `build(weights)` that returns the model."""
