name: spectrograms
description: 125x64 log-mel spectrograms of the WAV files in a folder, or of synthesized tones if none is given.
schedule: "0 0 * * *"
start_date: 2026-01-01
mode: streaming
preview: true # Airflow's tab may show rows
source:
  python: spectrograms.py:generate
  chunks: 4
  params:
    wav_folder: ${SPECTROGRAMS_WAVS:-}
    chunks: 4 # as above: each chunk takes every fourth file
    tones: 250 # in each chunk, when there is no folder
columns:
  features: {dtype: float32, shape: [125, 64]}
splits: {train: 0.98, test: 0.02}
split_by: source
destinations:
  gcs: ${SPECTROGRAMS_GCS:-../../.state/output/spectrograms/gcs} # gs://bucket/prefix
  hub: ${SPECTROGRAMS_HUB:-../../.state/output/spectrograms/hub} # hf://datasets/owner/name
checks: {max_size_ratio: 0.9}
airflow: {pool: shardmill, tasks: 2}
