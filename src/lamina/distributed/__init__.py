"""Process groups, and how their ranks shard a model."""
