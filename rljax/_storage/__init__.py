"""Checkpoints, run folders and their migrations."""
