"""Networks, algorithms and the learner. Knows no environment."""
