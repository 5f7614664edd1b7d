import re
import types
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from scipy.special import expit

import rljax
from rljax._networks import cpu_gradients, layers
from tests.support import assert_close
from tests.training.toys import Guess

KEY = jax.random.key(0)
TWO, BOX = rljax.Discrete(2), rljax.Box(-1, 3, (2,))
OBS = np.float32([0.5, -1, 2])


def noisy(network, obs):
    """Parameters with no zero bias or small head, and without the initialiser's compilation."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, KEY, obs)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


def first_carry(network):
    return [network.initial_carry] if isinstance(network, rljax.RecurrentNetwork) else []


def affine(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def test_mlp_is_two_orthogonal_tanh_networks():
    network = rljax.mlp(TWO)
    params = jax.device_get(jax.jit(network.init)(KEY, OBS))
    actor, critic = params["actor"], params["critic"]
    stack = [*actor["dense"], *critic["dense"], *actor["heads"], critic["head"]]
    for layer, gain in zip(stack, [2**0.5] * 4 + [0.01, 1], strict=True):
        singular = np.linalg.svd(layer["kernel"], compute_uv=False)
        np.testing.assert_allclose(singular, gain, rtol=1e-4)
        assert not layer["bias"].any()
    assert not np.allclose(actor["dense"][1]["kernel"], critic["dense"][1]["kernel"], atol=0.1)

    def features(side):
        return np.tanh(affine(side["dense"][1], np.tanh(affine(side["dense"][0], OBS))))

    params = noisy(network, OBS)
    policy, value = network.apply(params, OBS)
    assert_close(value, affine(params["critic"]["head"], features(params["critic"]))[0], 1e-4)
    logits = affine(params["actor"]["heads"][0], features(params["actor"]))
    assert_close(policy.log_prob(1), np.log(expit(logits[1] - logits[0])), 1e-4)


def test_wide_layers_are_the_qr_factors_of_their_noise_without_batched_lapack():
    init = jax.jit(
        jax.vmap(partial(layers.initialize, plan=[layers.Kernel((n, 130), 1.0) for n in (3, 120)]))
    )
    keys = jax.random.split(KEY, 2)
    for key, *kernels in zip(keys, *init(keys), strict=True):
        for noise, kernel in zip(jax.random.normal(key, (2, 120, 130)), kernels, strict=True):
            q, r = np.linalg.qr(np.float64(noise[: len(kernel)]).T)
            assert_close(kernel, (q * np.sign(np.diag(r))).T, 1e-4)
    assert set(re.findall(r'num_batch_dims = "(\d)"', init.lower(keys).as_text())) == {"0"}


def test_cnn_equals_scipys_correlation():
    network = rljax.cnn(TWO, convolutions=[(1, 3, 2)], hidden_sizes=())
    image = np.random.default_rng(0).integers(256, size=(7, 9, 2), dtype=np.uint8)
    obs = {"image": image, "speed": OBS}
    params = noisy(network, obs)
    params["critic"]["obs_units"] = network.init(KEY, obs)["critic"]["obs_units"]
    layer = params["critic"]["convolutions"][0][0]
    maps = scipy.signal.correlate(image / 255, layer["kernel"][..., 0], "valid")[::2, ::2]
    features = np.append(OBS, np.maximum(maps + layer["bias"], 0))
    assert_close(network.apply(params, obs)[1], affine(params["critic"]["head"], features)[0], 1e-4)


def test_gru_follows_its_equations():
    network = rljax.gru(TWO, carry_size=4, hidden_sizes=(), shared=True)
    params, carry = noisy(network, OBS), np.float32([0.1, -0.4, 0.9, 0])
    cell = params["shared"]["gru"]
    x, h = np.split(affine(cell["input"], OBS), 3), np.split(affine(cell["carry"], carry), 3)
    reset, keep = expit(x[0] + h[0]), expit(x[1] + h[1])
    expected = keep * carry + (1 - keep) * np.tanh(x[2] + reset * h[2])
    assert_close(network.apply(params, OBS, {"shared": carry})[2], {"shared": expected})


def test_mingru_follows_its_equations():
    network = rljax.mingru(TWO, carry_size=4, hidden_sizes=(), shared=True)
    params, carry = noisy(network, OBS), np.float32([0.1, -0.4, 0.9, 0])
    gate, new = np.split(affine(params["shared"]["mingru"]["input"], OBS), 2)
    expected = expit(gate) * carry + (1 - expit(gate)) * new
    assert_close(network.apply(params, OBS, {"shared": carry})[2], {"shared": expected})


@pytest.mark.parametrize(
    ("options", "kind", "varies"),
    [
        (dict(initial_log_scale=-1.0), rljax.Normal, False),
        (dict(initial_log_scale=-1.0, state_dependent_scale=True), rljax.Normal, True),
        (dict(initial_log_scale=-1.0, continuous="tanh"), rljax.TanhNormal, False),
    ],
)
def test_a_gaussian_starts_at_its_scale(options, kind, varies):
    network = rljax.mlp(BOX, hidden_sizes=(), critic=False, **options)
    params = jax.jit(network.init)(KEY, OBS)
    (first, value), (second, _) = (network.apply(params, x) for x in (OBS, -OBS))
    assert type(first) is kind and value is None and params.keys() == {"actor"}
    # A plain Gaussian's scale is in half-widths, and a squashed one's is taken before the squash.
    assert_close(first.log_scale, np.full(2, -1 + np.log(2) * (kind is rljax.Normal)), 0.05)
    assert (first.log_scale != second.log_scale).all() == varies


def test_any_pytree_of_spaces_with_a_mask_on_each_branch():
    space = {"push": BOX, "keys": (rljax.Discrete(3), rljax.Discrete(4))}
    mask = {"push": None, "keys": (np.array([0, 1, 0], bool), np.array([1, 0, 0, 1], bool))}
    network, obs = rljax.mlp(space, continuous="beta"), {"x": OBS, "action_mask": mask}
    params = noisy(network, obs)
    assert params["actor"]["dense"][0]["kernel"].shape == (3, 64)

    @jax.jit
    @jax.vmap
    def act(key):
        policy = network.apply(jax.tree.map(lambda x: x / 10, params), obs)[0]
        return policy.to_action(policy.sample(key))

    actions = jax.device_get(act(jax.random.split(KEY, 500)))
    assert [set(x) for x in actions["keys"]] == [{1}, {0, 3}]
    assert -1 <= actions["push"].min() < -0.5 and 2.5 < actions["push"].max() <= 3


@pytest.mark.parametrize("continuous", ["normal", "beta"])
def test_many_equal_branches_equal_their_own_layers(continuous):
    boxes = [rljax.Box(-1, 1 + i, (2,)) for i in range(8)]
    masks = [np.array([i % 2, 1], bool) for i in range(8)]
    space, mask = [TWO, *boxes, *[TWO] * 8], [None] * 9 + masks
    network = rljax.mlp(space, hidden_sizes=(), continuous=continuous)
    obs = {"x": OBS, "action_mask": mask}
    params = noisy(network, obs)
    if continuous == "normal":
        params["actor"]["action_units"] = jax.jit(network.init)(KEY, obs)["actor"]["action_units"]
    with jax.numpy_rank_promotion("raise"):
        parts = jax.jit(network.apply)(params, obs)[0].parts
    for part, head, own, legal in zip(parts, params["actor"]["heads"], space, mask, strict=True):
        out = affine(head, OBS)
        if own == TWO:
            assert_close((part.logits, part.action_mask), (out, legal))
        elif continuous == "normal":
            half = (own.high - own.low) / 2
            expected = own.low + half * (1 + out), head["log_scale"] + np.log(half)
            assert_close((part.loc, part.log_scale), expected)
        else:
            expected = *np.split(1 + np.logaddexp(0, out), 2), own.high
            assert_close((part.alpha, part.beta, part.high), expected)


@pytest.mark.parametrize("branch", [TWO, BOX])
def test_the_arithmetic_does_not_grow_with_equal_branches(branch):
    def arithmetic(count):
        network = rljax.mlp([branch] * count)

        def loss(params):
            policy = network.apply(params, OBS)[0]
            return policy.log_prob(policy.sample(KEY)) + policy.entropy() + policy.kl(policy)

        program = jax.jit(jax.grad(loss)).lower(jax.eval_shape(network.init, KEY, OBS))
        return re.findall(r"stablehlo\.(dot_general|exponential|multiply)", program.as_text())

    assert arithmetic(8) == arithmetic(24) != []


@pytest.mark.parametrize(
    ("build", "options"),
    [(rljax.mlp, {"critic_only": "secret"}), (rljax.gru, {}), (rljax.gru, {"shared": True})],
)
def test_the_actor_alone_gives_the_same_policy(build, options):
    network, obs = build(TWO, **options), {"x": OBS, "secret": OBS}
    params = noisy(network, obs)
    trainer = rljax.Trainer(Guess(lambda coin: obs), network)
    actor, own = trainer.policy(types.SimpleNamespace(params=params), critic=False)
    seen = {name: x for name, x in obs.items() if name != options.get("critic_only")}
    assert "critic" not in own
    assert jax.tree.map(np.shape, jax.eval_shape(actor.init, KEY, seen)) == jax.tree.map(
        np.shape, own
    )
    whole = network.apply(params, obs, *first_carry(network))[0]
    for given in obs, seen:
        policy, value, *carry = actor.apply(own, given, *first_carry(actor))
        assert_close(policy, whole, 0)
        assert value is None and not any("critic" in x for x in carry)


@pytest.mark.parametrize("shape", [(4, 84, 84), (3, 210, 160), (17, 19, 19), (1, 28, 28)])
def test_cnn_warns_of_channels_first(shape):
    init = rljax.cnn(TWO, hidden_sizes=()).init
    with pytest.warns(UserWarning, match="move them last"):
        jax.eval_shape(init, KEY, np.zeros(shape))
    with warnings.catch_warnings(action="error"):
        for fine in (*shape[1:], shape[0]), (9, 9, 17), (7, 9, 21):
            jax.eval_shape(init, KEY, np.zeros(fine))


def test_only_a_cpu_gets_the_cpus_derivatives():
    network, images = rljax.cnn(TWO, critic=False), np.zeros((5, 6, 6, 1), np.float32)

    def loss(params):
        return jax.vmap(network.apply, (None, 0))(params, images)[0].entropy().sum()

    traced = jax.jit(jax.grad(loss)).trace(jax.eval_shape(network.init, KEY, images[0]))

    def counts(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return [text.count(f"stablehlo.{op}") for op in ("optimization_barrier", "convolution")]

    # Plainly, a convolution has one more for its kernel's gradient.
    assert counts("cuda") == counts("tpu") == [0, 2]
    assert counts("cpu") == [3, 0]


@pytest.mark.parametrize(
    ("build", "continuous"), [(rljax.mlp, "beta"), (rljax.cnn, "tanh"), (rljax.gru, "normal")]
)
def test_raw_keys_and_no_rank_promotion(build, continuous):
    network = build({"gear": TWO, "push": [BOX] * 8}, continuous=continuous)

    def loss(params, key, obs):
        out = network.apply(params, obs, *first_carry(network))
        x = out[0].sample(key)
        return out[0].log_prob(x) + out[0].to_action(x)["push"][0][0] + out[1]

    def gradients(key, obs):
        return jax.vmap(jax.grad(loss), (None, None, 0))(network.init(key, obs[0]), key, obs)

    with jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(gradients, jax.random.PRNGKey(0), np.ones((3, 4, 4), np.float32))
    assert shapes["critic"]["head"]["bias"].shape == (3, 1)


def test_only_the_critic_sees_its_own_entries():
    network, obs = rljax.mlp(TWO, critic_only=["secret"]), {"x": OBS, "secret": OBS}
    params = noisy(network, obs)
    (p, v), (q, w) = (network.apply(params, obs | {"secret": x}) for x in (OBS, -OBS))
    assert_close(p, q, 0)
    assert abs(v - w) > 0.01


@pytest.mark.parametrize("build", [rljax.mlp, rljax.cnn, rljax.gru, rljax.mingru])
def test_bfloat16_layers_train_float32_weights(build):
    learner, ones = rljax.Learner(build(BOX, dtype=jnp.bfloat16)), np.ones((4, 4), np.float32)
    state = jax.eval_shape(learner.init, KEY, rljax.PPO(), ones)
    steps = rljax.Trajectory(
        obs=np.ones((4,) * 4),
        action=np.ones((4, 4, 2)),
        reward=ones,
        terminated=ones,
        truncated=ones,
    )
    program = jax.jit(learner.update).trace(KEY, state, steps)
    new, metrics = program.out_info
    assert "bf16" in str(program.jaxpr) and metrics["loss"].dtype == np.float32
    assert {x.dtype for x in jax.tree.leaves(new.params)} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("fast", "plain", "shapes"),
    [
        *((cpu_gradients.matmul, jnp.matmul, [(5,), (5, n)]) for n in (1, 3, 6)),
        (cpu_gradients.matmul, jnp.matmul, [(13,), (13, 6)]),
        *(
            (
                partial(lambda n, *x: cpu_gradients.convolution(*x, n), stride),
                partial(cpu_gradients.plain_convolution, stride=stride),
                [(8, 7, 2), (3, 3, 2, 4)],
            )
            for stride in (1, 2)
        ),
    ],
)
def test_the_cpu_products_equal_the_plain_ones_to_the_second_derivative(fast, plain, shapes):
    rng = np.random.default_rng(0)
    x, kernels = rng.normal(0, 0.3, (3, *shapes[0])), rng.normal(0, 0.3, (2, *shapes[1]))

    def derivatives(product, kernel):
        def loss(x, kernel):
            return jnp.sin(jax.vmap(product, (0, None))(x, kernel)).sum()

        def curvature(kernel):
            return sum(jnp.sum(g**2) for g in jax.grad(loss, (0, 1))(x, kernel))

        one = jax.jacfwd(product, 1)(x[0], kernel).sum(0)
        return jax.value_and_grad(loss, (0, 1))(x, kernel), jax.grad(curvature)(kernel), one

    results = [jax.jit(jax.vmap(partial(derivatives, f)))(kernels) for f in (fast, plain)]
    assert_close(*results, 1e-3)


@pytest.mark.parametrize(
    ("message", "build", "obs"),
    [
        ("action_space", lambda: rljax.mlp(2), OBS),
        ("hidden_sizes must be a sequence", lambda: rljax.mlp(TWO, hidden_sizes=64), OBS),
        ("has no Box", lambda: rljax.mlp(TWO, continuous="tanh"), OBS),
        ("no scale", lambda: rljax.mlp(BOX, continuous="beta", initial_log_scale=-1), OBS),
        ("finite bounds", lambda: rljax.mlp(rljax.Box(0, np.inf, ()), continuous="tanh"), OBS),
        ("overflows", lambda: rljax.mlp(rljax.Box(-3.4e38, 3.4e38, ()), continuous="tanh"), OBS),
        ("overflows", lambda: rljax.mlp(rljax.Box(0, [1, 1e30]), continuous="beta"), OBS),
        ("need a critic", lambda: rljax.mlp(TWO, shared=True, critic=False), OBS),
        ("needs shared=False", lambda: rljax.mlp(TWO, shared=True, critic_only="a"), OBS),
        (r"critic_only names \['a'\]", lambda: rljax.mlp(TWO, critic_only="a"), {"b": OBS}),
        ("cnn needs an image", lambda: rljax.cnn(TWO), OBS),
        ("do not fit", lambda: rljax.cnn(TWO, convolutions=[(4, 5, 1)]), np.zeros((3, 8, 8))),
        ("structure of the action", lambda: rljax.mlp([TWO]), {"x": OBS, "action_mask": OBS[:2]}),
    ],
)
def test_a_bad_network_is_refused_by_name(message, build, obs):
    with pytest.raises((TypeError, ValueError), match=message):
        network = build()
        jax.eval_shape(lambda: network.apply(network.init(KEY, obs), obs))
