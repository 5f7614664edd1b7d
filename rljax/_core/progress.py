"""The progress bar."""

import sys
from typing import Any

import jax


def progress_bar(**options: Any) -> Any:
    """tqdm's, which in a notebook is its widget. Of several processes, the first shows it."""
    from tqdm.auto import tqdm

    # A log file does not need ten lines a second.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    options["disable"] = jax.process_index() != 0
    return tqdm(unit_scale=True, dynamic_ncols=True, miniters=0, mininterval=interval, **options)
