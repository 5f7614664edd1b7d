"""Environments: the protocol, the built-in tasks and adapters for other libraries."""

from rljax.envs._make import make
from rljax.envs._protocol import Env, TimeStep

__all__ = ["Env", "TimeStep", "make"]
