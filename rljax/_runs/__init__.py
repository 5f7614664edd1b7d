"""Runs: their settings, their folders, and the loop that Python and the command share."""
