name: corpus
description: State of the Union addresses, one a night and one paragraph a row.
schedule: "0 2 * * *"
start_date: 2026-01-01
mode: streaming
preview: true # Airflow's tab may show rows
source:
  python: corpus.py:paragraphs
splits: {train: 0.9, test: 0.1}
split_by: id
destinations:
  main: ${CORPUS_REPO:-../../.state/output/corpus}/text # hf://datasets/owner/name/text
airflow: {pool: shardmill}
