"""Measuring a model's ranges, and quantising by them."""
