"""The ways in which the worker can run a model."""
