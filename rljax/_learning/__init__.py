"""From a trajectory to new parameters."""
