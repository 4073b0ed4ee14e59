name: speeches
description: State of the Union addresses, one paragraph a row, with their tokens counted. Run by hand, as v1.
preview: true # Airflow's tab may show rows
source:
  python: speeches.py:generate
tokens:
  tokenizer: ${SPEECHES_TOKENIZER:-openai-community/gpt2}
destinations:
  gcs: ${SPEECHES_GCS:-../../.state/output/speeches/gcs} # gs://bucket/prefix
  hub: ${SPEECHES_HUB:-../../.state/output/speeches/hub} # hf://datasets/owner/name
checks: {max_size_ratio: 0.4}
airflow: {pool: shardmill}
