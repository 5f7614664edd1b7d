"""Version 1 stored each part of a `Joint` on its own. Many equal parts are now one stack."""

from collections.abc import Mapping
from functools import partial

import jax
import numpy as np

from rljax._core.distributions.joint import Joint
from rljax._core.records import PyTree
from rljax._storage import leaves
from rljax._storage.leaves import Stored


def stack_parts(stored: Mapping[str, Stored], like: PyTree, within: str = "") -> dict[str, Stored]:
    """Replaces the leaves of each `Joint` that the file has part by part and `like` has stacked."""
    stored = dict(stored)
    for path, joint in leaves.nodes(like, Joint):
        prefix = within + path
        parts = jax.eval_shape(lambda x: x.parts, joint)
        stored = stack_parts(stored, parts, f"{prefix}parts/")
        apart = {f"{prefix}parts/{name}": x for name, x in leaves.named_leaves(parts).items()}
        is_current = all(prefix + name in stored for name in leaves.named_leaves(joint))
        if is_current or not apart.keys() <= stored.keys():
            continue
        read = [leaves.to_leaf(name, stored.pop(name), x) for name, x in apart.items()]
        whole = Joint(jax.tree.unflatten(jax.tree.structure(parts), read))
        for name, x in leaves.named_leaves(whole).items():
            stored[prefix + name] = Stored(x.dtype.name, partial(np.asarray, x))
    return stored
