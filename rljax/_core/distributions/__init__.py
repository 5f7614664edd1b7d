"""Action distributions."""

import jax

from rljax._core.distributions.base import Distribution
from rljax._core.distributions.categorical import Categorical
from rljax._core.distributions.continuous import Beta, Normal, TanhNormal
from rljax._core.distributions.joint import Joint
from rljax._core.distributions.means import masked_entropy, masked_kl, masked_log_prob

__all__ = [
    "Beta",
    "Categorical",
    "Distribution",
    "Joint",
    "Normal",
    "TanhNormal",
    "masked_entropy",
    "masked_kl",
    "masked_log_prob",
]

# Lets `jax.export` serialise a function that returns one of these.
for _kind in Categorical, Normal, TanhNormal, Beta, Joint:
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"rljax.{_kind.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
