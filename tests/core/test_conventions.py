"""Every public array function, through every convention."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import rljax

ARRAY_FUNCTIONS = """
    discounted_cumsum td_errors shift_values gae discounted_returns lambda_returns n_step_returns
    vtrace segment_ids segment_positions segment_lengths segment_sum segment_decays length_mask
    masked_mean normalize masked_entropy masked_kl explained_variance policy_gradient_loss ppo_loss
    value_loss sampled_kl masked_log_prob segment_mean sequence_mean group_advantages
"""
OTHER_FUNCTIONS = {"pad_episodes", "static", "token_log_probs"}
FLAGS = ("mask", "terminated", "truncated", "ends")
LOGITS = ("dist", "p", "q")
SCALARS = dict(
    gamma=0.875, lambda_=0.75, decay=0.5, clip_epsilon=0.25, clip_epsilon_high=0.5, eps=0.125
) | dict(max_rho=1.5, max_c=1.25, max_pg_rho=2.0, last_value=3.0, dual_clip=2.5)
STATICS = dict(n=2, length=5, stop_gradient=True)
LEFT_AT_DEFAULT = ("axis", "axis_name", "method", "ddof", "estimator", "per_step")
SHAPE = (4, 2)


class Case:
    """A function with an argument of the right kind for each of its parameters."""

    def __init__(self, name):
        self.function = getattr(rljax, name)
        self.parameters = inspect.signature(self.function).parameters
        self.statics = {k: v for k, v in STATICS.items() if k in self.parameters}
        self.names = [k for k in self.parameters if k not in (*STATICS, *LEFT_AT_DEFAULT)]
        self.unmasked = ["ends"] if name in ("segment_mean", "sequence_mean") else []
        if name == "segment_mean":
            self.function = partial(self.function, per_step=True)

    def __call__(self, arguments, stop_gradient=True):
        statics = self.statics | {"stop_gradient": stop_gradient}
        return jax.tree.leaves(self.function(**arguments, **{k: statics[k] for k in self.statics}))

    def arguments(self, seed=0, shape=SHAPE):
        rng = np.random.default_rng(seed)

        def draw(name):
            if name in SCALARS:
                return np.float32(SCALARS[name])
            if name == "lengths":
                return rng.integers(0, 6, shape, np.int32)
            if name == "x" and "dist" in self.names:
                return rng.integers(0, 3, shape).astype(np.float32)
            if name in FLAGS:
                flags = rng.permutation(np.arange(np.prod(shape)) % 3 == 1).reshape(shape)
                return ~flags if name == "mask" else flags
            # Small whole numbers, which every dtype holds exactly.
            return rng.integers(-2, 3, shape + (3,) * (name in LOGITS)).astype(np.float32)

        return {name: draw(name) for name in self.names}


def convert(arguments, data=None, flags=None):
    def one(name, x):
        dtype = flags if name in FLAGS else data
        return x if dtype is None or name in SCALARS else x.astype(dtype)

    return {name: one(name, x) for name, x in arguments.items()}


def assert_same(actual, expected, float_dtype=np.float32):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == (float_dtype if e.dtype.kind == "f" else e.dtype)
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, 1e-5, 1e-5, equal_nan=False)


def bury(case, arguments, junk):
    """Puts `junk` under the mask, and sets every flag there that does not count."""
    live = arguments["mask"]

    def one(name, x):
        if name in ("mask", *SCALARS, *case.unmasked):
            return x
        where = live[..., None] if name in LOGITS else live
        return np.where(where, x, x.dtype.type(junk))

    return {name: one(name, x) for name, x in arguments.items()}


def stays_the_same_under_transformations(case):
    members = [case.arguments(seed) for seed in range(4)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *members)
    expected = jax.tree.map(lambda *ys: np.stack(ys), *map(case, members))

    def on_one_device(shard):
        return [y[None] for y in case({name: x[0] for name, x in shard.items()})]

    mesh, spec = jax.sharding.Mesh(jax.devices()[:4], "i"), PartitionSpec("i")
    assert_same(jax.jit(jax.vmap(case))(stacked), expected)
    assert_same(jax.jit(lambda xs: jax.lax.map(case, xs))(stacked), expected)
    sharded = jax.shard_map(on_one_device, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_same(jax.jit(sharded)(stacked), expected)


def takes_any_kind_of_array(case):
    arguments = case.arguments()
    expected = case(arguments)
    assert all(y.dtype in (np.float32, np.int32, bool) for y in expected)
    assert_same(case(jax.device_put(arguments)), expected)
    assert_same(case({name: x.tolist() for name, x in arguments.items()}), expected)
    assert_same(case(convert(arguments, np.int8, np.float32)), expected)
    assert_same(case(convert(arguments, jnp.bfloat16, np.uint8)), expected)
    assert_same(case(convert(arguments, np.float16)), expected)
    for name, x in case.arguments().items():
        np.testing.assert_array_equal(arguments[name], x, f"{name} was modified")


def keeps_its_precision_under_x64(case):
    arguments = case.arguments()
    expected = case(arguments)
    floats = {k: x.astype(float) for k, x in arguments.items() if x.dtype.kind == "f"}
    with jax.enable_x64(True):
        assert_same(case(arguments | floats), expected, np.float64)
        if floats.keys() - SCALARS.keys():
            numbers = {k: v for k, v in SCALARS.items() if k in arguments}
            shapes = jax.eval_shape(lambda: case(arguments | numbers))
            assert [y.dtype for y in shapes] == [y.dtype for y in expected]


def takes_one_step(case):
    one = case.arguments(shape=(1,))
    results = case(one)
    assert all(np.isfinite(y).all() for y in results)
    if "mask" in one:
        padded = {k: x if k in SCALARS else np.repeat(x[None], 8, 0) for k, x in one.items()}
        padded = {k: x.reshape(SHAPE + x.shape[2:]) if x.ndim else x for k, x in padded.items()}
        padded["mask"] = np.arange(8).reshape(SHAPE) == 0
        for y, expected in zip(case(padded), results, strict=True):
            np.testing.assert_allclose(np.ravel(y)[0], expected, 1e-5, 1e-6)


def ignores_what_is_masked_in_values_and_gradients(case):
    @jax.jit
    def evaluate(arguments):
        def total(reals):
            results = case(arguments | reals, stop_gradient=False)
            return sum((y * (y + 1)).sum() for y in results if y.dtype.kind == "f") + 0.0, results

        reals = {k: x for k, x in arguments.items() if x.dtype.kind == "f"}
        return jax.grad(total, has_aux=True)(reals)

    arguments = case.arguments()
    gradients, results = evaluate(arguments)
    assert_same(results, case(arguments))
    assert all(np.isfinite(g).all() for g in gradients.values())
    assert not gradients or any(np.any(np.asarray(g)) for g in gradients.values())
    if "mask" not in arguments:
        return
    for x in map(np.asarray, (*results, *gradients.values())):
        assert not (x.ndim and x[~arguments["mask"]].any())
    for junk in np.nan, np.inf, -np.inf, 3e38:
        assert_same(evaluate(bury(case, arguments, junk)), (gradients, results))
        empty = bury(case, arguments | {"mask": np.zeros(SHAPE, bool)}, junk)
        assert not any(np.asarray(y).any() for y in jax.tree.leaves(evaluate(empty)))
    with jax.debug_nans(False):
        assert_same(case(bury(case, arguments, np.nan)), results)


def refuses_shapes_that_would_broadcast(case):
    arguments = case.arguments()
    per_step = [name for name in arguments if name not in SCALARS]
    for name in arguments if len(per_step) > 1 else arguments.keys() - per_step:
        x = arguments[name]
        wrong = x[:, :1] if x.ndim else np.full((4, 1), x)
        with pytest.raises(AssertionError, match=rf"\b{name}\b.*\(4, 1"):
            case(arguments | {name: wrong})


def takes_flags_and_coefficients_by_keyword(case):
    for name in case.parameters.keys() & {*SCALARS, *FLAGS, "axis"}:
        if name not in ("mask", "ends", "last_value"):
            assert case.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY


def does_not_trace_again(case):
    events = []

    def listen(event, duration, **_):
        events.append(event)

    case(case.arguments())
    changed = {k: x / 2 if k in SCALARS else x for k, x in case.arguments(1).items()}
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        case(changed)
        again = len(events)
        jax.eval_shape(lambda x: x, 0)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert again == 0 < len(events)


@pytest.mark.parametrize(
    "convention",
    [
        takes_any_kind_of_array,
        stays_the_same_under_transformations,
        keeps_its_precision_under_x64,
        takes_one_step,
        ignores_what_is_masked_in_values_and_gradients,
        refuses_shapes_that_would_broadcast,
        takes_flags_and_coefficients_by_keyword,
        does_not_trace_again,
    ],
)
@pytest.mark.parametrize("name", ARRAY_FUNCTIONS.split())
def test_convention(name, convention):
    with (
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        convention(Case(name))


def test_every_public_array_function_is_listed():
    public = {name: getattr(rljax, name) for name in rljax.__all__}
    functions = {
        name
        for name, x in public.items()
        if callable(x) and not inspect.isclass(x) and x.__module__.startswith("rljax._core")
    }
    assert functions == {*ARRAY_FUNCTIONS.split(), *OTHER_FUNCTIONS}
