"""Auto Cache and Accelerate's cache, which skip whole model calls.

`optimization.py` holds what the two share. Its `Forecaster` stands in for the skipped calls, and
a `Pacing` says which those are: a `Budget` for Auto Cache, and a `Tolerance` for Accelerate.
Tune Cache (`recording.py`, `search.py`, `tuner.py`) finds a `CachePlan` for Auto Cache.
"""
