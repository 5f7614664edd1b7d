"""The estimators as plain loops in float64, written forwards from their definitions.

Each takes one sequence with no mask. `over_batch` deletes the masked steps and maps the rest.
"""

from types import SimpleNamespace

import numpy as np


def rest_of_episode(s, t):
    for k in range(t, len(s.rewards)):
        yield k
        if s.terminated[k] or s.truncated[k]:
            return


def bootstrap(s, t):
    return 0.0 if s.terminated[t] else s.gamma[t] * s.next_values[t]


def weighted_sum(s, t, terms, decays):
    return sum(terms[k] * np.prod(decays[t:k]) for k in rest_of_episode(s, t))


def n_step(s, t, n):
    steps = list(rest_of_episode(s, t))[:n]
    total = sum(s.rewards[k] * np.prod(s.gamma[t:k]) for k in steps)
    return total + np.prod(s.gamma[t : steps[-1]]) * bootstrap(s, steps[-1])


def lambda_return(s, t):
    """The average of the n-step returns; the longest takes the weight that is left."""
    *inner, last = rest_of_episode(s, t)
    weights = [np.prod(s.lambda_[t:k]) * (1 - s.lambda_[k]) for k in inner]
    weights.append(np.prod(s.lambda_[t:last]))
    return sum(weight * n_step(s, t, n) for n, weight in enumerate(weights, 1))


def estimates(s):
    steps = range(len(s.rewards))
    errors = np.array([s.rewards[t] + bootstrap(s, t) - s.values[t] for t in steps])
    advantages = np.array([weighted_sum(s, t, errors, s.gamma * s.lambda_) for t in steps])
    rho, c, pg_rho = (np.minimum(np.exp(s.log_ratios), m) for m in (s.max_rho, s.max_c, s.max_pg))
    traces = np.array([weighted_sum(s, t, rho * errors, s.gamma * s.lambda_ * c) for t in steps])
    later = [
        s.gamma[t] * s.lambda_[t] * traces[t + 1] if len(list(rest_of_episode(s, t))) > 1 else 0
        for t in steps
    ]
    cumsum = [weighted_sum(s, t, s.rewards, s.gamma) for t in steps]
    return {
        "discounted_cumsum": cumsum,
        "td_errors": errors,
        "shift_values": [*s.values[1:], 7.0][: len(steps)],
        "gae.advantages": advantages,
        "gae.targets": advantages + s.values,
        "discounted_returns": [n_step(s, t, len(steps)) for t in steps],
        "discounted_returns.unbootstrapped": cumsum,
        "lambda_returns": [lambda_return(s, t) for t in steps],
        "vtrace.advantages": pg_rho * (errors + later),
        "vtrace.targets": traces + s.values,
    } | {f"n_step_returns.{n}": [n_step(s, t, n) for t in steps] for n in (1, 6, 99)}


def over_batch(case, axis):
    shape = case["rewards"].shape
    full = {"mask": True, "truncated": False} | {k: x for k, x in case.items() if x is not None}
    full = {k: np.moveaxis(np.broadcast_to(x, shape), axis, -1) for k, x in full.items()}
    mask = full.pop("mask")
    results = {}
    for index in np.ndindex(mask.shape[:-1]):
        live = mask[index]
        sequence = SimpleNamespace(**{k: x[index][live].astype(float) for k, x in full.items()})
        for name, y in estimates(sequence).items():
            results.setdefault(name, np.zeros(mask.shape))[index][live] = y
    return {name: np.moveaxis(y, -1, axis) for name, y in results.items()}
