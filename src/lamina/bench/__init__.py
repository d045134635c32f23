"""Measurements, each with its distance from the machine's limit and a check that the model was right."""
