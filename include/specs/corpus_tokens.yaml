name: corpus_tokens
description: The tokens of each paragraph of `corpus`, in the same split.
after: corpus
mode: streaming
preview: true # Airflow's tab may show rows
source:
  dataset: corpus.yaml
  python: corpus.py:tokens
  params:
    tokenizer: ${CORPUS_TOKENIZER:-openai-community/gpt2}
columns:
  tokens: {dtype: uint16, shape: [null]}
destinations:
  main: ${CORPUS_REPO:-../../.state/output/corpus}/tokens # hf://datasets/owner/name/tokens
airflow: {pool: shardmill}
