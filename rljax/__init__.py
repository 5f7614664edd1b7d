"""The on-policy reinforcement-learning core for JAX."""

from rljax import envs
from rljax._core.records import static
from rljax._core.spaces import Box, Discrete
from rljax._training.cpu import configure_cpu
from rljax.envs._protocol import Env, TimeStep

__all__ = ["Box", "Discrete", "Env", "TimeStep", "configure_cpu", "envs", "static"]
