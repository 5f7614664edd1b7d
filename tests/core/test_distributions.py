"""Distributions against SciPy, numerical integration and closed forms."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from rljax import (
    Beta,
    Categorical,
    Joint,
    Normal,
    TanhNormal,
    masked_entropy,
    masked_kl,
    masked_log_prob,
)
from rljax._core.distributions.base import draw_noise, fill_rows, sample_from_noise

INF, NAN = np.inf, np.nan
KEY = jax.random.key(0)
X = np.ones((4, 3))
LOW, HIGH = np.array([-2.0, 0.5, 0.0]), np.array([1.0, 4.0, 0.25])

# Each builds a distribution from two real arrays [..., 3].
MAKERS = {
    "categorical": lambda a, b: Categorical(a + b),
    "masked": lambda a, b: Categorical(a + b, action_mask=jnp.broadcast_to(LOW < 0.2, a.shape)),
    "normal": Normal,
    "tanh": lambda a, b: TanhNormal(a, b, low=LOW, high=HIGH),
    "beta": lambda a, b: Beta(1 + a * a, 1 + b * b, low=LOW, high=HIGH),
    "joint": lambda a, b: Joint(
        {"a": Categorical(a), "b": [Normal(a, b), Joint((TanhNormal(b, a),))]}
    ),
    "branches": lambda a, b: Joint([Normal(a, b), *[Categorical(a + b)] * 8]),
}
every_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
# Each program here runs on a few numbers, so optimising it would take longer than it saves.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=(2, *shape)).astype(np.float32)


def assert_trees_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: assert_allclose(a, b, tolerance, tolerance), actual, expected)


def assert_finite(tree):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)), tree


def everything(p, q, key=KEY):
    x = p.sample(key)
    return x, p.mode(), p.to_action(x), p.log_prob(x), p.entropy(), p.kl(q)


@jit
def sample(dist):
    return dist.sample(KEY)


def expectation(function, loc, scale):
    """E function(u) for u ~ N(loc, scale²), with breaks where tanh bends."""
    breaks = np.clip((np.array([-20, -3, 0, 3, 20]) - loc) / scale, -11, 11)
    return integrate.quad(
        lambda z: np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * function(loc + scale * z),
        *(-12, 12),
        points=np.unique(breaks),
        limit=200,
    )[0]


class TestCategorical:
    @pytest.mark.parametrize("n", [1, 2, 5, 300])
    @pytest.mark.parametrize("masked", [False, True])
    def test_matches_scipy(self, n, masked):
        rng = np.random.default_rng(n)
        a, b = 3 * draw(n, 6, n)
        x = rng.integers(n, size=6)
        legal = (rng.random((6, n)) < 0.5) | (np.arange(n) == x[:, None]) | (not masked)
        p, q = (special.softmax(np.where(legal, np.float64(y), -INF), -1) for y in (a, b))

        @jit
        def run(a, b):
            p, q = (Categorical(y, action_mask=legal if masked else None) for y in (a, b))
            gradient = jax.grad(lambda a: p.replace(logits=a).log_prob(x).sum())(a)
            return p.log_prob(x), p.entropy(), p.kl(q), p.mode(), gradient

        log_prob, entropy = np.log(p[np.arange(6), x]), stats.entropy(p, axis=-1)
        expected = log_prob, entropy, stats.entropy(p, q, axis=-1), p.argmax(-1), np.eye(n)[x] - p
        assert_trees_close(run(a, b), expected)

    @pytest.mark.parametrize("offset", [0.0, -1e30])
    def test_sample_frequencies(self, offset):
        logits = np.log([1.0, 9.0, 3.0, 6.0]) + offset
        rows = np.ones((20_000, 1))
        dist = Categorical(rows * logits, action_mask=rows * [1, 0, 1, 1])
        expected = [1 / 3, 0, 1 / 3, 1 / 3] if offset else [0.1, 0, 0.3, 0.6]
        assert_allclose(np.bincount(sample(dist)) / 20_000, expected, atol=0.02)

    def test_minus_infinity_logit(self):
        with jax.debug_nans():
            value, gradient = jax.value_and_grad(masked_entropy)(jnp.array([0.0, 1.0, -INF]))
        assert_allclose(value, 0.582203, atol=1e-6)
        assert_allclose(gradient, [0.196612, -0.196612, 0], atol=1e-6)

    @pytest.mark.parametrize(
        ("logits", "mask", "expected"),
        [
            ([-30, -30, 0], [1, 1, 0], [0.5, 0.5, 0]),
            ([-1e30, -1e30, 0], [1.0, 1.0, 0.0], [0.5, 0.5, 0]),
            ([2, NAN, INF], [True, False, False], [1, 0, 0]),
            ([-INF, 5, -INF], [1, 0, 1], [0.5, 0, 0.5]),
            ([NAN, 5, 1], [0, 0, 0], [1 / 3] * 3),
            ([-INF] * 3, None, [1 / 3] * 3),
            ([3e38, -3e38, 0], None, [1, 0, 0]),
        ],
    )
    def test_exact_masks_with_finite_gradients(self, logits, mask, expected):
        dist = Categorical(logits, action_mask=mask)
        probs = np.exp([dist.log_prob(action) for action in range(3)])
        assert_allclose(probs, expected, rtol=1e-6, atol=0)
        assert_allclose(dist.entropy(), stats.entropy(expected), rtol=1e-6)

        def total(logits):
            p = Categorical(logits, action_mask=mask)
            return 100 * (p.log_prob(0) + p.entropy() + p.kl(dist) + dist.kl(p))

        assert_finite(jax.value_and_grad(total)(dist.logits))

    @pytest.mark.parametrize("n", [3, 5])
    def test_no_illegal_action_whatever_the_logits_and_noise(self, n):
        rng = np.random.default_rng(0)
        logits, noise = rng.choice([NAN, INF, -INF, 0, 3e38, -3e38], size=(2, 50_000, n))
        legal = rng.random((50_000, n)) < 0.5
        rows = np.arange(50_000)
        for mask in legal, None:
            allowed = np.ones_like(legal) if mask is None else mask
            possible = allowed & (logits != -INF)
            dist = Categorical(logits, action_mask=mask)
            picks = jax.jit(lambda d, noise: (d.mode(), sample_from_noise(d, noise)))(dist, noise)
            for x in jax.device_get(picks):
                assert_array_equal(allowed[rows, x], allowed.any(-1))
                assert_array_equal(possible[rows, x], possible.any(-1))

    @pytest.mark.parametrize("n", [3, 30])
    def test_nan_in_a_legal_logit_shows(self, n):
        # XLA reduces large arrays with a kernel whose maximum passes over NaN.
        logits, x = np.zeros((9000, n)), np.zeros(9000, int)
        logits[1] = -INF
        logits[:2, 1] = NAN
        good = Categorical(np.zeros_like(logits))
        run = jax.jit(lambda p, q, x: (p.log_prob(x), p.entropy(), p.kl(q), q.kl(p)))
        for mask in None, np.ones_like(logits):
            for value in run(Categorical(logits, action_mask=mask), good, x):
                assert_array_equal(np.flatnonzero(np.isnan(value)), [0, 1])

    def test_an_index_that_is_no_action_is_impossible(self):
        n = 300
        log_prob = jit(Categorical(np.zeros((4, n))).log_prob)
        for x in [-1, n, -100, 2], [0.5, NAN, INF, 2.0]:
            assert_allclose(log_prob(np.array(x)), [-INF, -INF, -INF, -np.log(n)], 1e-6)
        assert_allclose(log_prob(np.full(4, 2, np.uint8)), -np.log(n), 1e-6)

    def test_kl_is_infinite_only_where_q_lacks_support(self):
        narrow, wide = Categorical([0.0, 0.0, -INF]), Categorical([0.0, 0.0, -200.0])
        with jax.debug_nans():
            assert narrow.kl(wide) == 0
            assert wide.kl(narrow) == INF

    def test_masks_are_quiet_under_debug_nans(self):
        def total(logits, mask):
            p = Categorical(logits, action_mask=mask)
            q = Categorical(2 * logits, action_mask=mask)
            return p.log_prob(p.mode()) + p.entropy() + p.kl(q)

        with jax.debug_nans():
            for mask in [1, 0, 1], [0, 0, 0]:
                assert_finite(jax.value_and_grad(total)(jnp.array([0.0, 1.0, 2.0]), mask))

    def test_true_kl_gradient(self):
        gradient = jit(jax.grad(masked_kl))(np.log([0.8, 0.2]), np.zeros(2))
        assert_allclose(gradient, [0.221807, -0.221807], atol=1e-6)


class TestNormal:
    def test_matches_scipy(self):
        (loc, log_scale), (x, _) = draw(0, 4, 3), draw(1, 4, 3)
        dist, peer = Normal(loc, log_scale), stats.norm(loc, np.exp(log_scale))
        assert_allclose(dist.log_prob(x), peer.logpdf(x).sum(-1), 1e-5)
        assert_allclose(dist.entropy(), peer.entropy().sum(-1), 1e-5)
        assert_array_equal(dist.mode(), loc)
        assert_array_equal(dist.to_action(x), x)

    @pytest.mark.parametrize("kind", [Normal, TanhNormal])
    def test_kl_matches_integration(self, kind):
        p, q = stats.norm(0.3, np.exp(-0.5)), stats.norm(-1.0, np.exp(0.4))
        expected = expectation(lambda u: p.logpdf(u) - q.logpdf(u), 0.3, np.exp(-0.5))
        assert_allclose(kind([0.3, 0.3], -0.5).kl(kind([-1.0, -1.0], 0.4)), 2 * expected, 1e-5)

    @pytest.mark.parametrize("kind", [Normal, TanhNormal])
    def test_samples(self, kind):
        x = np.asarray(sample(kind(np.full((20_000, 2), 3.0), [-1.0, 0.5])))
        z = (x - 3) / np.exp([-1.0, 0.5])
        assert stats.kstest(z.ravel(), "norm").statistic < 0.015
        assert abs(np.corrcoef(z.T)[0, 1]) < 0.04

    @pytest.mark.parametrize("shape", [(), (3,), (1, 3), (4, 3)])
    def test_log_scale_is_repeated_over_the_batch(self, shape):
        assert Normal(np.zeros((4, 3)), np.zeros(shape)).log_scale.shape == (4, 3)


class TestTanhNormal:
    def test_log_prob_is_the_density_of_the_action(self):
        loc, log_scale = 0.5 * draw(0, 4, 3)
        dist = TanhNormal(loc, log_scale, low=LOW, high=HIGH)
        u = draw(1, 4, 3)[0]
        action = LOW + (HIGH - LOW) * (np.tanh(np.float64(u)) + 1) / 2

        def cdf(a):
            return stats.norm.cdf(
                np.arctanh(2 * (a - LOW) / (HIGH - LOW) - 1), loc, np.exp(log_scale)
            )

        density = (cdf(action + 1e-6) - cdf(action - 1e-6)) / 2e-6
        assert_allclose(dist.to_action(u), action, atol=1e-6)
        assert_allclose(dist.log_prob(u), np.log(density).sum(-1), atol=1e-4)

    def test_saturated_log_prob(self):
        assert_allclose(TanhNormal([0.0], 0.0).log_prob([10.0]), -32.305233, 1e-6)

    def test_entropy_error_is_as_documented(self):
        locs, log_scales = [0, 0.2, -0.5, 1, 2, -3.5, 6, 30], [-10, -3, -1, 0, 0.5, 1, 2, 4, 6]
        loc, log_scale = (x.reshape(-1, 1) for x in np.meshgrid(locs, log_scales))

        def log_slope(u):
            return np.log(1.5) + 2 * (np.log(2) - u - np.logaddexp(0, -2 * u))

        expected = [
            stats.norm(m, s).entropy() + expectation(log_slope, m, s)
            for m, s in zip(loc[:, 0], np.exp(log_scale[:, 0]), strict=True)
        ]
        entropy = jit(lambda m, s: TanhNormal(m, s, low=-1, high=2).entropy())
        assert_allclose(entropy(loc, log_scale), expected, rtol=1e-6, atol=3e-6)
        with jax.enable_x64():
            assert_allclose(entropy(loc, log_scale), expected, rtol=0, atol=1e-6)

    def test_finite_at_saturation(self):
        grid = np.meshgrid([-1e4, 0.0, 50.0], [-20.0, 0.0, 20.0], [-1e4, 0.0, 50.0])
        loc, log_scale, u = (x.reshape(-1, 1) for x in grid)

        def total(loc, log_scale, u):
            p = TanhNormal(loc, log_scale)
            terms = p.log_prob(u), p.entropy(), p.kl(TanhNormal(u, 0.0)), p.to_action(u)
            return sum(term.sum() for term in terms)

        assert_finite(jit(jax.value_and_grad(total, (0, 1, 2)))(loc, log_scale, u))

    def test_actions_stay_within_awkward_bounds(self):
        low, high = np.sort(draw(0, 1000), 0)
        dist = TanhNormal(np.zeros(1000), 0.0, low=low, high=high)
        for u in -50.0, 50.0:
            action = dist.to_action(np.full(1000, u))
            assert ((action >= low) & (action <= high)).all()


class TestBeta:
    alpha = np.array([[0.5, 1.0, 2.0], [7.0, 30.0, 1.2]])
    beta = np.array([[0.7, 1.0, 5.0], [1.0, 20.0, 0.6]])

    def test_matches_scipy(self):
        dist = Beta(self.alpha, self.beta, low=LOW, high=HIGH)
        peer = stats.beta(self.alpha, self.beta, LOW, HIGH - LOW)
        x = peer.rvs(random_state=0).astype(np.float32)
        assert_allclose(jit(Beta.log_prob)(dist, x), peer.logpdf(x).sum(-1), atol=1e-4)
        assert_allclose(jit(Beta.entropy)(dist), peer.entropy().sum(-1), atol=1e-4)
        assert_array_equal(dist.to_action(x), x)

    def test_kl_matches_integration(self):
        p, q = stats.beta(2.0, 5.0, -1, 4), stats.beta(3.5, 0.8, -1, 4)
        expected = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -1, 3)[0]
        p, q = Beta([2.0, 2.0], 5.0, low=-1, high=3), Beta([3.5, 3.5], 0.8, low=-1, high=3)
        assert_allclose(jit(Beta.kl)(p, q), 2 * expected, 1e-5)

    def test_samples(self):
        x = sample(Beta(np.full((10_000, 1), 2.0), 0.7, low=-1.0, high=3.0))
        assert stats.kstest(np.ravel(x), stats.beta(2.0, 0.7, -1, 4).cdf).statistic < 0.025

    def test_mode(self):
        alpha, beta = [2.0, 1.0, 1.0, 3.0, 0.5, 1.0, 0.3], [4.0, 1.0, 3.0, 0.5, 2.0, 0.5, 0.6]
        mode = jit(Beta.mode)(Beta(alpha, beta, low=-4, high=4))
        assert_allclose(mode, [-2, 0, -4, 4, -4, 4, -4])

    def test_finite_at_the_bounds(self):
        def total(alpha, beta, x):
            return Beta(alpha, beta, low=LOW, high=HIGH).log_prob(x).sum()

        run = jit(jax.value_and_grad(total, (0, 1, 2)))
        for x in LOW, HIGH, LOW - 1:
            assert_finite(run(self.alpha, self.beta, np.stack([x, x])))


class TestJoint:
    def test_parts_are_summed_not_averaged(self):
        dist = Joint([Categorical([0.0, 0.0]), Normal([0.0, 0.0], 0.0)])
        assert_allclose(dist.log_prob([1, [0.0, 0.0]]), -2.531024, 1e-6)
        assert_allclose(dist.entropy(), 3.531024, 1e-6)
        other = Joint([Categorical(np.log([0.8, 0.2])), Normal([1.0, 2.0], 0.0)])
        assert_allclose(dist.kl(other), stats.entropy([0.5, 0.5], [0.8, 0.2]) + 2.5, 1e-6)

    def test_equal_parts_are_sampled_independently(self):
        part = Categorical(np.zeros((4000, 2)))
        first, second = sample(Joint((part, part)))
        assert abs(np.mean(first == second) - 0.5) < 0.05

    @pytest.mark.parametrize(
        "kind", ["masked", "tanh", pytest.param("beta", marks=pytest.mark.slow)]
    )
    def test_many_equal_parts_give_what_each_gives_alone(self, kind):
        def alone(ps, qs):
            keys = jax.random.split(KEY, 9)
            results = jax.vmap(
                lambda p, q, key: everything(MAKERS[kind](*p), MAKERS[kind](*q), key)
            )
            return results(ps, qs, keys)

        def together(ps, qs):
            p, q = (Joint([MAKERS[kind](*x) for x in xs]) for xs in (ps, qs))
            return everything(p, q), p.parts[7], jax.tree.map(lambda x: x[1], p).parts[7]

        ps, qs = draw(0, 9, 2, 4, 3)
        results, part, row = jit(together)(ps, qs)
        expected = jit(alone)(ps, qs)
        assert_trees_close([np.stack(x) for x in results[:3]], list(expected[:3]))
        assert_trees_close(results[3:], tuple(np.sum(x, 0) for x in expected[3:]), 1e-4)
        assert_trees_close(part, MAKERS[kind](*ps[7]))
        assert_trees_close(row, MAKERS[kind](*ps[7, :, 1]))

    def test_kl_between_parts_that_stack_differently(self):
        p, q = Categorical([0.0, 1.0]), Categorical([0.0, 0.0], action_mask=[1, 1])
        kl = jit(lambda: Joint([p] * 8).kl(Joint([p] * 8).replace(parts=[p] * 6 + [q] * 2)))()
        assert_allclose(kl, 2 * stats.entropy(special.softmax([0, 1]), [0.5, 0.5]), 1e-5)

    def test_each_part_gives_its_own_action(self):
        dist = Joint({"u": TanhNormal([0.5], 0.0), "k": Categorical([0.0, 1.0])})
        assert_trees_close(dist.to_action(dist.mode()), {"u": np.tanh([0.5]), "k": 1})


class TestEveryKind:
    @every_kind
    def test_maps_stacks_and_gathers(self, make):
        (a, b), (c, d) = draw(0, 2, 4, 3), draw(1, 2, 4, 3)

        def summary(p, q):
            return p.mode(), p.log_prob(q.mode()), p.entropy(), p.kl(q)

        @jit
        def run(a, b, c, d):
            p = jax.lax.map(lambda ab: jax.vmap(make)(*ab), (a, b))
            q = make(c, d)
            assert all(leaf.shape[:2] == (2, 4) for leaf in jax.tree.leaves((p, q)))

            def rows(tree):
                return jax.tree.map(lambda x: x.reshape(8, *x.shape[2:])[np.array([6, 1])], tree)

            return summary(rows(p), rows(q)), rows(summary(make(a, b), q))

        assert_trees_close(*run(a, b, c, d))

    @every_kind
    def test_noise_can_be_drawn_ahead_from_shapes(self, make):
        def ahead(key, dist):
            return sample_from_noise(dist, draw_noise(jax.eval_shape(lambda: dist), key))

        # The same program gives the same samples, and comparing them needs no compilation.
        dist = jax.eval_shape(make, *draw(0, 4, 3))
        programs = (jax.make_jaxpr(f)(KEY, dist) for f in (ahead, lambda k, d: d.sample(k)))
        assert len(set(map(str, programs))) == 1

    @every_kind
    @pytest.mark.parametrize(
        ("given", "computed"),
        [(jnp.bfloat16, "f4"), (np.float16, "f4"), (np.float32, "f4"), (np.float64, "f8")],
    )
    def test_dtypes_under_x64_and_strict_promotion(self, make, given, computed):
        def run(a, mask):
            p = make(a, a)
            return everything(p, p), masked_entropy(p, mask), masked_kl(p, p, mask)

        with (
            jax.enable_x64(),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            results = jax.eval_shape(run, np.zeros((4, 3), given), np.ones(4, int))
        dtypes = {x.dtype for x in jax.tree.leaves(results)}
        assert dtypes - {np.dtype("i4")} == {np.dtype(computed)}

    @pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
    def test_logged_actions_of_any_dtype_under_strict_promotion(self, dtype):
        dist = Joint([Categorical(X), Normal(X, 0)])
        with jax.numpy_dtype_promotion("strict"):
            result = jax.eval_shape(dist.log_prob, [X[:, 0].astype(dtype), X.astype(dtype)])
        assert result.dtype == np.float32

    @every_kind
    def test_gradients_match_finite_differences(self, make):
        def total(x, y):
            p, q = make(*x), make(*y)
            return (p.log_prob(q.mode()) + 2 * p.entropy() + 3 * p.kl(q)).sum()

        point, step = np.float64(draw(0, 2, 4, 3)), 1e-6 * np.float64(draw(1, 2, 4, 3))
        with jax.enable_x64():
            run = jit(jax.value_and_grad(lambda point: total(*point)))
            (up, slope), (down, _) = jax.device_get((run(point + step), run(point - step)))
        assert_allclose(np.vdot(slope, step), (up - down) / 2, 1e-4)

    @every_kind
    def test_traces_under_shard_map_with_a_shared_key(self, make):
        def run(a, b):
            return everything(make(a, b), make(b, a))

        mesh, rows = Mesh(jax.devices()[:2], "devices"), PartitionSpec("devices")
        sharded = jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows)
        results = jax.eval_shape(sharded, *draw(0, 8, 3))
        assert {x.shape[0] for x in jax.tree.leaves(results)} == {8}

    def test_a_subclass_keeps_the_constructor(self):
        class Clipped(Normal):
            def to_action(self, x):
                return jnp.clip(x, -1, 1)

        dist = jax.tree.map(lambda x: x, Clipped([3.0], 0.0))
        assert dist.to_action(dist.mode()) == 1

    def test_a_sample_of_the_users_own_is_honoured(self):
        class Stubborn(Categorical):
            def sample(self, key):
                return jnp.ones_like(super().sample(key))

        class Coin(NamedTuple):
            heads: jax.Array

            def sample(self, key):
                return jax.random.bernoulli(key, self.heads)

        part = Stubborn(np.zeros((50, 2)))
        for dist in part, Joint({"a": Joint([part] * 8)}), Coin(np.ones(50)):
            ahead = jit(lambda d: sample_from_noise(d, draw_noise(d, KEY)))(dist)
            assert np.all(jax.tree.leaves((ahead, sample(dist))))

    def test_any_pytree_is_made_harmless_row_by_row(self):
        dist = {"rows": np.full((2, 1, 3), NAN), "low": np.full(2, NAN), "shared": np.zeros(3)}
        expected = {"rows": [[[NAN] * 3], [[1] * 3]], "low": [NAN, 0], "shared": np.zeros(3)}
        jax.tree.map(assert_array_equal, fill_rows(dist, np.array([True, False])), expected)

    @pytest.mark.slow
    def test_survives_export(self):
        pytest.importorskip("flatbuffers")

        def make(a, b):
            return Joint({name: make(a, b) for name, make in MAKERS.items()})

        a, b = draw(0, 4, 3)
        exported = jax.export.deserialize(jax.export.export(jax.jit(make))(a, b).serialize())
        assert_trees_close(exported.call(a, b), make(a, b))

    def test_integers_and_half_precision_are_computed_in_float32(self):
        assert Normal([0, 1], 0).log_prob([1, 1]).dtype == np.float32
        logits = jnp.zeros(5000, jnp.bfloat16)
        assert_allclose(jit(masked_entropy)(logits), np.log(5000), 1e-6)


class TestMaskedMeans:
    mask = np.array([1, 0, 1, 0])

    @every_kind
    def test_a_masked_step_does_not_exist(self, make):
        p, q = jax.device_get((make(*draw(0, 4, 3)), make(*draw(1, 4, 3))))
        live = self.mask == 1

        def poison(dist, junk):
            return jax.tree.map(
                lambda x: x if x.dtype == bool else np.where(live, x.T, junk).T, dist
            )

        def with_gradients(function, *dists):
            value, gradients = jax.value_and_grad(function, allow_int=True)(dists)
            return value, [g for g in jax.tree.leaves(gradients) if g.dtype != jax.dtypes.float0]

        def masked(dists, mask):
            return masked_entropy(dists[0], mask) + 3 * masked_kl(*dists, mask)

        def deleted(dists):
            p, q = jax.tree.map(lambda x: x[live], dists)
            return p.entropy().mean() + 3 * p.kl(q).mean()

        run = jit(lambda p, q, mask: with_gradients(lambda d: masked(d, mask), p, q))
        expected = jit(lambda p, q: with_gradients(deleted, p, q))(p, q)
        for junk in NAN, INF, -INF, 0.0, 3e38:
            assert_trees_close(run(poison(p, junk), poison(q, -junk), self.mask), expected)
        value, gradients = run(poison(p, NAN), q, 0 * self.mask)
        assert value == 0
        assert not any(map(np.any, gradients))

    def test_log_probs_of_a_joint_ignore_junk_in_it_and_in_the_actions(self):
        (a, b), live = draw(0, 4, 3), self.mask[:, None] == 1
        x = [np.where(live[:, 0], 2, -100), np.where(live, b, NAN).tolist()]

        def total(a):
            return masked_log_prob(Joint([Categorical(a), Normal(a, 0.0)]), x, self.mask).sum()

        value, gradient = jit(jax.value_and_grad(total))(np.where(live, a, NAN))
        each = special.log_softmax(a, -1)[:, 2] + stats.norm.logpdf(b - a).sum(-1)
        assert_allclose(value, each[::2].sum(), 1e-5)
        assert_allclose(gradient, live * (np.eye(3)[2] - special.softmax(a, -1) + b - a), atol=1e-5)

    def test_every_live_step_of_an_axis_has_the_same_weight(self):
        def means(p, q, mask, **axis):
            return masked_entropy(p, mask, **axis), masked_kl(p, q, mask, **axis)

        args = *draw(0, 2, 3, 4), np.array([[1, 0, 0], [1, 1, 1]])
        spread = jit(jax.vmap(partial(means, axis_name="i"), out_axes=None, axis_name="i"))(*args)
        assert_trees_close(spread, jit(means)(*args))

    def test_arrays_are_logits(self):
        a, b = draw(0, 4, 3)
        p, q = special.softmax(a, -1), special.softmax(b, -1)
        assert_allclose(masked_entropy(a.tolist()), stats.entropy(p, axis=-1).mean(), 1e-5)
        kl = masked_kl(a, Categorical(b), [1.0, 0.0, 1.0, 0.0])
        assert_allclose(kl, stats.entropy(p, q, axis=-1)[::2].mean(), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Categorical(1.0), AssertionError, r"logits needs a last axis"),
        (lambda: Categorical(["a"]), TypeError, r"logits must hold real numbers"),
        (lambda: Categorical([0, 0], action_mask=[0, -INF]), ValueError, r"action_mask must hold"),
        (lambda: Categorical(X[:, :0]), ValueError, r"logits must hold at least one action"),
        (lambda: Categorical(X, action_mask=X[0]), AssertionError, r"\(4, 3\), action_mask \(3,\)"),
        (lambda: Categorical(X).log_prob(X[:, :1]), AssertionError, r"x \(4, 1\), batch \(4,\)"),
        (lambda: Categorical(X).kl(Categorical(X[0])), AssertionError, r"q_logits \(3,\)"),
        (lambda: Categorical(X).kl(Normal(X, X)), TypeError, r"Categorical and Normal"),
        (lambda: Normal(0.0, 0.0), AssertionError, r"loc needs a last axis"),
        (lambda: Normal(X, X[:, :1]), AssertionError, r"loc \(4, 3\), log_scale \(4, 1\)"),
        (lambda: Normal(X[:, :1], X[:, 0]), AssertionError, r"loc \(4, 1\), log_scale \(4,\)"),
        (lambda: Normal(X, X).log_prob(X[0]), AssertionError, r"x \(3,\), loc \(4, 3\)"),
        (lambda: Normal(X, X).kl(Normal(X[0], 0)), AssertionError, r"q_loc \(3,\)"),
        (lambda: TanhNormal(X, X, low=[0, 0]), AssertionError, r"loc \(4, 3\), low \(2,\)"),
        (lambda: TanhNormal(X, X, high=INF), ValueError, r"low and high must be finite"),
        (lambda: TanhNormal(X, X).kl(TanhNormal(X, X, low=0)), ValueError, r"same low and high"),
        (lambda: TanhNormal(X, X, low=-3.4e38, high=3.4e38), ValueError, r"square overflows"),
        (lambda: TanhNormal(X, X, high=1e300), ValueError, r"must be finite"),
        (lambda: Beta(X, X, high=1e30), ValueError, r"square overflows"),
        (lambda: Joint([Normal(X, X)] * 8).log_prob([X] * 7 + [X[0]]), AssertionError, r"7 of x"),
        (lambda: Beta(X, X, low=1.0), ValueError, r"low < high"),
        (lambda: Beta(X, 0.0), ValueError, r"beta must be positive"),
        (lambda: Beta(X, X).log_prob(X[:, 0]), AssertionError, r"x \(4,\), alpha \(4, 3\)"),
        (lambda: Joint([]), TypeError, r"parts must be a pytree of one or more distributions"),
        (lambda: Joint([X]), TypeError, r"got \['ndarray'\]"),
        (lambda: Joint([Normal(X, X), Normal(X[0], 0)]), AssertionError, r"parts\[1\] \(\)"),
        (lambda: Joint([Normal(X, X)]).log_prob(X), ValueError, r"x must have the structure"),
        (lambda: masked_entropy(X, X), AssertionError, r"dist \(4,\), mask \(4, 3\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_traced_bounds_that_differ_give_nan():
    kl = jit(lambda high: Beta([2.0], 2.0).kl(Beta([2.0], 2.0, high=high)))
    assert_array_equal([kl(1.0), kl(2.0)], [0, NAN])
