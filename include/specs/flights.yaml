name: flights
description: Flights that left New York, one day a night. Each day takes the flights of the same date in 2013.
# So `time_hour` steps back a year each January, and `status` finds those nights unusual until you accept them.
schedule: "0 2 * * *"
start_date: 2026-01-01
preview: true # Airflow's tab may show rows
source:
  python: flights.py:generate
  chunks: 3 # one for each airport
destinations:
  gcs: ${FLIGHTS_GCS:-../../.state/output/flights/gcs} # gs://bucket/prefix
  hub: ${FLIGHTS_HUB:-../../.state/output/flights/hub} # hf://datasets/owner/name
checks: {min_rows: 100, max_size_ratio: 0.6}
airflow: {pool: shardmill, tasks: 1}
