"""The stages of a run, and the upkeep of a dataset. The CLI, the Python API and the operators all call these."""
