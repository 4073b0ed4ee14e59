name: delays
description: How late each carrier's flights were, for each day of the dataset `flights`.
after: flights
mode: streaming
preview: true # Airflow's tab may show rows
source:
  python: delays.py:generate
destinations:
  main: ${DELAYS_TO:-../../.state/output/delays}
airflow: {pool: shardmill}
