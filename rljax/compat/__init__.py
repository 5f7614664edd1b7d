"""The functions of five earlier systems, with their names, array layouts and numbers.

Several of their formulas differ from the textbook's. Use these to port code and to reproduce old
results, then move to the core call that each docstring names.
"""

from rljax.compat import garage, mlagents, rlgraph, tensorforce, trax

__all__ = ["garage", "mlagents", "rlgraph", "tensorforce", "trax"]
