"""Runs in each Python that the tests start. Most live for seconds, and would collect all through torch's import."""

import gc

gc.set_threshold(100_000)
