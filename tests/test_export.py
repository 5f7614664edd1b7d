"""A policy as an ONNX file, run by ONNX Runtime in a process that has no JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete

import rljax
from tests.envs.test_images import Film
from tests.envs.test_policy import RAW, SPACE, started, without
from tests.envs.toys import host
from tests.learning.linear import LEARNER, OBS, random_trajectory
from tests.support import run_python
from tests.training.toys import KEY

pytestmark = pytest.mark.slow
PLAY = """
import sys
sys.modules["jax"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession("actor.onnx")
names = [x.name for x in session.get_inputs()]
for size in 1, 7:
    *obs, carry = (x[:, :size] for x in np.load("inputs.npz").values())
    carry, rows = [carry[0]] * (len(names) - len(obs)), []
    for entries in zip(*obs):
        action, *carry = session.run(None, dict(zip(names, [*entries, *carry], strict=True)))
        rows.append(action)
    np.save(f"actions{size}.npy", rows)
"""


class Noise:
    """Observations far from the normal, so that the normaliser matters."""

    def __init__(self, action_space, is_image=False):
        self.action_space, self.is_image = action_space, is_image

    def reset(self, key):
        if self.is_image:
            return (), {"image": jax.random.bits(key, (40, 40, 2), jnp.uint8)}
        obs = {"x": 50 + 20 * jax.random.normal(key, (5,))}
        if isinstance(self.action_space, rljax.Discrete):
            obs["action_mask"] = (obs["x"] > 50).at[2].set(True)
        return (), obs

    def step(self, key, state, action):
        obs = self.reset(key)[1]
        return state, rljax.TimeStep(obs=obs, reward=1.0, terminated=False, truncated=False)


BOX = rljax.Box(np.float32([15, -400]), np.float32([25, 0]))
CASES = {
    "mlp": (Noise(BOX), rljax.mlp(BOX)),
    "squashed": (Noise(BOX), rljax.mlp(BOX, continuous="tanh")),
    "cnn": (Noise(BOX, is_image=True), rljax.cnn(BOX)),
    "gru": (Noise(BOX), rljax.gru(BOX)),
    "mingru": (Noise(BOX), rljax.mingru(BOX)),
    "masked": (Noise(rljax.Discrete(5)), rljax.mlp(rljax.Discrete(5))),
    "recipe": (Noise(BOX), None),
}


@pytest.fixture
def jax2onnx():
    # It needs Flax, which can install beside a JAX that is too new for it to import.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    return pytest.importorskip("jax2onnx", exc_type=ImportError)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_gives_the_trainers_actions(case, jax2onnx, tmp_path):
    env, network = CASES[case]
    options = dict(network=network, normalize_obs=True) if network else {}
    trainer, ppo, _ = rljax.recipe(env, num_envs=4, **options)
    state = trainer.init(KEY, ppo)
    # Weights so large that some actions reach their bounds.
    heads = jax.tree.map(lambda x: 150 * x, state.params["actor"]["heads"])
    state = state.replace(params=state.params | {"actor": state.params["actor"] | {"heads": heads}})
    actor, params = trainer.policy(state, critic=False)
    is_recurrent = "gru" in case

    obs = jax.vmap(jax.vmap(env.reset))(jax.random.split(KEY, (3, 7)))[1]
    carry = np.zeros((1, 7, 64), np.float32)

    def act(*inputs):
        carry = [{"actor": inputs[-1]}] * is_recurrent
        distribution, _, *carry = actor.apply(params, dict(zip(obs, inputs, strict=False)), *carry)
        return distribution.to_action(distribution.mode()), *jax.tree.leaves(carry)

    batch, arrays = jax.export.symbolic_shape("B"), [*obs.values(), *[carry] * is_recurrent]
    inputs = [jax.ShapeDtypeStruct((*batch, *x.shape[2:]), x.dtype) for x in arrays]
    jax2onnx.to_onnx(jax.vmap(act), inputs, return_mode="file", output_path=tmp_path / "actor.onnx")
    np.savez(tmp_path / "inputs.npz", *obs.values(), carry)
    run_python(PLAY, cwd=tmp_path)

    def play(sequence):
        def step(carry, obs):
            return trainer.act(KEY, state, obs, carry, greedy=True)[::-1]

        return jax.lax.scan(step, network.initial_carry if is_recurrent else None, sequence)[1]

    expected = np.asarray(jax.vmap(play, 1, 1)(obs))
    assert len(np.unique(expected)) > 3
    for size in 1, 7:
        actions = np.load(tmp_path / f"actions{size}.npy")
        np.testing.assert_allclose(actions, expected[:, :size], rtol=1e-3, atol=0.02)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_the_file_takes_a_simulators_own_observations(x64, jax2onnx):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = host(lambda i: Film(SPACE, action_space=MultiDiscrete([2, 3])))
    _, trainer, state = started(env, normalize_obs=True, critic_only=["secret"])
    actor, params = trainer.policy(state, critic=False)
    leaves, structure = jax.tree.flatten(without(RAW, "secret"))

    def act(*entries):
        distribution, _ = actor.apply(params, structure.unflatten(entries))
        return distribution.to_action(distribution.mode())

    batch = jax.export.symbolic_shape("B")
    with jax.enable_x64(x64):
        leaves = [jnp.asarray(x) for x in leaves]
        inputs = [jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype) for x in leaves]
        model = jax2onnx.to_onnx(jax.vmap(act), inputs)
    session = onnxruntime.InferenceSession(model.SerializeToString())

    SPACE.seed(0)
    samples = [SPACE.sample() for _ in range(30)]
    for obs in samples:
        obs["action_mask"][[0, 2]] = 1
    columns = jax.tree.map(lambda *rows: np.stack(rows), *samples)
    entries = zip(
        session.get_inputs(), jax.tree.leaves(without(columns, "secret")), inputs, strict=True
    )
    feed = {x.name: column.astype(spec.dtype) for x, column, spec in entries}
    expected = np.array([trainer.act(KEY, state, obs, greedy=True)[0] for obs in samples])
    assert len(np.unique(expected, axis=0)) > 3
    np.testing.assert_array_equal(np.transpose(session.run(None, feed)), expected)


@pytest.mark.filterwarnings("ignore")
def test_training_goes_on_after_an_export(jax2onnx):
    """jax2onnx leaves its own `jnp.cumsum` in place, which takes fewer forms of call."""
    jax2onnx.to_onnx(lambda x: 2 * x, [(3,)])
    state = LEARNER.init(KEY, rljax.PPO(), OBS)
    assert LEARNER.update(KEY, state, random_trajectory())[1]["grad_norm"] > 0
