"""A seeded simulation of writers and readers that are paused, failed and killed at any storage call.

`python -m tests.simulation` runs many schedules; with `--replay SEED` it prints one, call by call.
"""
