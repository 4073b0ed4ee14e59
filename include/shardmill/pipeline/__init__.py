"""The stages of a run: plan, generate, write, upload, verify and publish. `run`, `push` and Airflow all call these."""
