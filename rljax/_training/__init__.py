"""Rollouts, normalisers, the trainer, sweeps and checkpoints."""
