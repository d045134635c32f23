"""Measuring a model's ranges, quantising by them, and judging the result."""
