"""What a learner keeps between updates."""

import jax

from rljax._algorithms.algorithm import Algorithm, with_arrays
from rljax._core.records import PyTree, Record


class LearnerState(Record):
    """What `Learner.init` gives and `Learner.update` takes and returns.

    Attributes:
        params: The network's parameters.
        opt_state: The optimiser's state, such as Adam's moments.
        algorithm: The hyperparameters. Replace them to change them, and nothing compiles again.
        iteration: The number of updates so far, which schedules read.
        baseline: The linear baseline's weights, or `None`.
    """

    params: PyTree
    opt_state: PyTree
    algorithm: Algorithm
    iteration: jax.Array
    baseline: jax.Array | None

    def __post_init__(self) -> None:
        self._set(algorithm=with_arrays(self.algorithm))
