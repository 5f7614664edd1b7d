"""What a learner keeps between updates."""

import dataclasses

import jax

from rljax._algorithms.algorithm import Algorithm, bind, with_arrays
from rljax._algorithms.schedules import at_iteration
from rljax._core.records import PyTree, Record
from rljax._core.trees import AxisName


class LearnerState(Record):
    """What `Learner.init` gives and `Learner.update` takes and returns.

    Attributes:
        params: The network's parameters.
        opt_state: The optimiser's state, such as Adam's moments.
        algorithm: The hyperparameters. Replace them to change them, and nothing compiles again.
        iteration: The number of updates so far, which schedules read.
        learned: A dict of what the algorithm learns beside the network; see `Algorithm`.
    """

    params: PyTree
    opt_state: PyTree
    algorithm: Algorithm
    iteration: jax.Array
    learned: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set(algorithm=with_arrays(self.algorithm))

    def _normalize(self, raw: PyTree) -> PyTree:
        """What `apply.normalize` does."""
        return raw


def current_algorithm(state: LearnerState, axis_name: AxisName = None) -> Algorithm:
    """The state's algorithm, with numbers for its schedules, and with `learned`."""
    return bind(at_iteration(state.algorithm, state.iteration), state.learned, axis_name)
