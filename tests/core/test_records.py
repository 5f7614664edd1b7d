"""Records: frozen, keyword-only pytrees with static fields."""

import copy
import pickle

import jax
import numpy as np
import pytest

from rljax._core.records import Record, static


class Settings(Record):
    rate: float
    limit: float | None = None
    repeats: int = static(2)

    def __post_init__(self):
        if self.rate < 0:
            raise ValueError("rate must not be negative")


def paths(record):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(record)}


def test_only_traced_fields_are_leaves():
    assert paths(Settings(rate=1.0, limit={"a": 3.0})) == {".rate": 1.0, ".limit['a']": 3.0}
    doubled = jax.tree.map(lambda x: 2 * x, Settings(rate=1.0, repeats=5))
    assert doubled == Settings(rate=2.0, repeats=5)


def test_it_is_keyword_only_frozen_and_no_tuple():
    with pytest.raises(TypeError, match="positional"):
        Settings(1.0)
    with pytest.raises(AttributeError):
        Settings(rate=1.0).rate = 2.0
    with pytest.raises(TypeError):
        iter(Settings(rate=1.0))


def test_replace_copies_and_checks():
    old = Settings(rate=1.0)
    assert old.replace(limit=4.0, repeats=3) == Settings(rate=1.0, limit=4.0, repeats=3)
    assert old == Settings(rate=1.0)
    with pytest.raises(ValueError, match="rate must not be negative"):
        old.replace(rate=-1.0)
    with pytest.raises(TypeError, match="rat"):
        old.replace(rat=1.0)


def test_jax_rebuilds_it_without_the_checks():
    batch = jax.tree.map(lambda x: np.array([x, -x]), Settings(rate=1.0))
    assert jax.jit(jax.vmap(jax.grad(lambda s: s.rate**s.repeats)))(batch).rate.tolist() == [2, -2]
    assert jax.eval_shape(lambda s: s, batch).rate.shape == (2,)


def test_only_static_fields_and_none_compile_again():
    traces = []

    @jax.jit
    def run(settings):
        traces.append((settings.repeats, settings.limit is None))
        return sum(settings.rate for _ in range(settings.repeats))

    first = Settings(rate=1.0)
    changes = {}, {"rate": 2.0}, {"repeats": 3}, {"limit": 1.0}, {"limit": 2.0}, {}
    assert [float(run(first.replace(**change))) for change in changes] == [2, 4, 3, 2, 2, 2]
    assert traces == [(2, True), (3, True), (2, False)]


def test_a_subclass_adds_fields_and_keeps_its_type():
    class More(Settings):
        weight: float
        name: str = static("more")

    more = jax.tree.map(lambda x: x + 1, More(rate=1.0, weight=2.0).replace(name="most"))
    assert more == More(rate=2.0, weight=3.0, name="most")
    assert paths(more) == {".rate": 2.0, ".weight": 3.0}
    with pytest.raises(ValueError, match="rate must not be negative"):
        More(rate=-1.0, weight=0.0)


class Bare(Settings):
    repeats = 7
    limit = 0.5


class Annotated(Settings):
    repeats: int = 7
    limit: float = 0.5


class Narrowed(Bare):
    repeats: int


class Mixin(Record):
    pass


class Mixed(Mixin, Settings):
    repeats = 7
    limit = 0.5


@pytest.mark.parametrize("kind", [Bare, Annotated, Narrowed, Mixed])
def test_a_new_default_keeps_the_kind_of_field(kind):
    assert kind(rate=1.0).repeats == 7
    assert kind(rate=1.0, repeats=1).repeats == 1
    assert paths(kind(rate=1.0)) == {".rate": 1.0, ".limit": 0.5}
    assert Settings(rate=1.0).repeats == 2


def test_a_subclass_can_make_a_field_static():
    class Fixed(Settings):
        limit = static(0.5)

    assert paths(Fixed(rate=1.0)) == {".rate": 1.0}
    assert Fixed(rate=1.0, limit=0.1).limit == 0.1


def test_a_static_field_needs_an_annotation():
    with pytest.raises(TypeError, match=r"'horizon'.* no type annotation"):

        class Unannotated(Settings):
            horizon = static(5)


def test_it_can_be_hashed_copied_and_pickled():
    settings = Settings(rate=1.0, repeats=3)
    assert {settings, copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))} == {settings}
