"""Set-up shared by the tests and the docstring examples."""

from hypothesis import settings

import rljax

rljax.configure_cpu(4)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
