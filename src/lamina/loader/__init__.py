"""From a config, a checkpoint and a back end to a model that is ready to run."""
