"""The driver for a pure environment: a whole run is one compiled program."""

from functools import partial

import jax

from rljax._acting.play import Match, Opponent
from rljax._acting.policy import Weights
from rljax._acting.pure import PureCollector
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.checks import is_traced
from rljax._core.records import PyTree
from rljax._core.trees import size_in_bytes
from rljax._learning.placement import TRAJECTORY, Role
from rljax._training import memory
from rljax._training.driver import STATE, WEIGHTS, Driver
from rljax._training.iteration import Iteration
from rljax._training.loop import MAX_BLOCK, block_of_iterations, run_in_blocks, scan_iterations
from rljax._training.state import TrainState


class CompiledDriver(Driver[PureCollector]):
    def run(self, state: TrainState, num_iterations: int) -> tuple[TrainState, Metrics]:
        program, results = self.placement.program, (STATE, Role.WHOLE)
        if is_traced(state):
            scan = partial(scan_iterations, self.iteration, num_iterations)
            return program(("scan", num_iterations), scan, [STATE], results)(state)

        def run(state: TrainState, count: jax.Array) -> tuple[TrainState, Metrics]:
            return block_of_iterations(self.iteration, MAX_BLOCK, state, count)

        compiled = program("run", run, [STATE, Role.WHOLE], results)
        return run_in_blocks(compiled, MAX_BLOCK, state, num_iterations)

    def collect(self, state: TrainState) -> tuple[TrainState, Trajectory]:
        roles = [STATE], (STATE, TRAJECTORY)
        return self.placement.program("collect", self.iteration.collect, *roles)(state)

    def evaluate(
        self,
        key: jax.Array,
        weights: Weights,
        env_params: PyTree,
        opponent: Opponent,
        num_episodes: int,
        max_steps: int,
        greedy: bool,
    ) -> Metrics:
        collector, is_random = self.collector, isinstance(opponent, str)
        needed = num_episodes * size_in_bytes(collector.example)
        memory.check_memory(needed, 1, f"num_episodes={num_episodes}", "evaluate in parts")

        def play(
            key: jax.Array, weights: Weights, env_params: PyTree, other: Opponent, limit: jax.Array
        ) -> Metrics:
            task, other = collector.task(env_params), "random" if is_random else other
            match = Match(task, collector.policy, weights, other, greedy, num_episodes)
            return match.evaluate(key, collector.example[1], limit)

        has_weights = isinstance(opponent, Weights)
        name = "evaluate", num_episodes, greedy, is_random, has_weights
        inputs = [Role.WHOLE, WEIGHTS, Role.WHOLE, WEIGHTS if has_weights else None, Role.WHOLE]
        program = self.placement.program(name, play, inputs, Role.WHOLE)
        other = opponent if has_weights else None
        return program(key, weights, env_params, other, min(max_steps, 2**31 - 1))

    def record(
        self, key: jax.Array, weights: Weights, env_params: PyTree, max_steps: int, greedy: bool
    ) -> tuple[Trajectory, PyTree]:
        collector = self.collector

        def play(key: jax.Array, weights: Weights, env_params: PyTree) -> tuple[Trajectory, PyTree]:
            match = Match(collector.task(env_params), collector.policy, weights, None, greedy, 1)
            return match.record(key, max_steps)

        inputs = [Role.WHOLE, WEIGHTS, Role.WHOLE]
        program = self.placement.program(("record", max_steps, greedy), play, inputs, Role.WHOLE)
        return program(key, weights, env_params)

    def for_sweep(self) -> Iteration[PureCollector]:
        return self.iteration
