"""A linear actor and critic, and their losses and gradients written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rljax

KEY = jax.random.key(0)
OBS = np.zeros(3, np.float32)
PARAMS = {
    "w": np.random.default_rng(1).normal(0, 0.5, (3, 4)).astype(np.float32),
    "v": np.random.default_rng(2).normal(0, 0.5, 3).astype(np.float32),
}
NETWORK = rljax.Network(
    init=lambda key, obs: jax.tree.map(jnp.asarray, PARAMS),
    apply=lambda params, obs: (rljax.Categorical(obs @ params["w"]), obs @ params["v"]),
)
LEARNER = rljax.Learner(NETWORK)
# With these, an update subtracts exactly the gradient of the loss.
ONE_STEP = dict(
    optimizer=optax.sgd, learning_rate=1.0, max_grad_norm=None, num_epochs=1, num_minibatches=1
)


def update(algorithm, trajectory, learner=LEARNER, key=KEY):
    return learner.update(key, learner.init(KEY, algorithm, OBS), trajectory)


def random_trajectory(seed=0, shape=(6, 4), **fields):
    rng = np.random.default_rng(seed)
    data = dict(
        obs=rng.normal(size=(*shape, 3)).astype(np.float32),
        next_obs=rng.normal(size=(*shape, 3)).astype(np.float32),
        action=rng.integers(4, size=shape),
        reward=rng.normal(size=shape).astype(np.float32),
        terminated=rng.random(shape) < 0.15,
        truncated=rng.random(shape) < 0.15,
    )
    return rljax.Trajectory(**data | fields)


def spoil(trajectory, mask):
    """Masks a trajectory, and puts rubbish under the mask."""

    def overwrite(x):
        rubbish = {"f": np.nan, "i": 10**6, "b": True}[x.dtype.kind]
        return np.where(mask.reshape(mask.shape + (1,) * (x.ndim - 2)), x, rubbish).astype(x.dtype)

    return jax.tree.map(overwrite, trajectory).replace(mask=mask)


def log_softmax(obs, params=PARAMS):
    logits = obs.astype(float) @ params["w"]
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def chosen(log_probs, action):
    return np.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def entropy(obs):
    log_p = log_softmax(obs)
    return -(np.exp(log_p) * log_p).sum(-1)


def advantages_by_loop(steps, value, next_value, gamma, lambda_):
    advantage, later = np.zeros(steps.reward.shape), 0.0
    for t in reversed(range(len(advantage))):
        bootstrap = np.where(steps.terminated[t], 0, next_value[t])
        later = np.where(steps.terminated[t] | steps.truncated[t], 0, later)
        later = steps.reward[t] + gamma * bootstrap - value[t] + gamma * lambda_ * later
        advantage[t] = later
    return advantage, advantage + value


def descend(steps, d_log_prob, d_entropy, d_value, d_logits=0.0):
    """The parameters after one step, given each step's derivatives of its loss."""
    log_p = log_softmax(steps.obs)
    p = np.exp(log_p)
    d_logits = d_logits + d_log_prob[..., None] * (np.eye(4)[steps.action] - p)
    d_logits -= np.asarray(d_entropy)[..., None] * p * (log_p + entropy(steps.obs)[..., None])
    return {
        "w": PARAMS["w"] - np.einsum("tbi,tba->ia", steps.obs, d_logits) / steps.reward.size,
        "v": PARAMS["v"] - np.einsum("tbi,tb->i", steps.obs, d_value) / steps.reward.size,
    }


def standardize(x):
    return (x - x.mean()) / (x.std() + 1e-8)
