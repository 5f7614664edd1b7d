"""From parameters to a rollout."""
