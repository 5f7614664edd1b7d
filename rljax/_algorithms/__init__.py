"""Hyperparameters, losses and baselines, and the data that they take."""
