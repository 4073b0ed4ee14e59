name: recordings
description: 125x64 log-mel spectrograms of WAV files. Run again, it makes only those of new and changed files.
mode: streaming
incremental: true
preview: true # Airflow's tab may show rows
source:
  python: recordings.py:generate
  items: ${RECORDINGS_WAVS:-../../.state/input/recordings}/**/*.wav # a folder, or gs://bucket/prefix
  items_per_chunk: 10
columns:
  features: {dtype: float32, shape: [125, 64]}
splits: {train: 0.98, test: 0.02}
split_by: source
destinations:
  gcs: ${RECORDINGS_GCS:-../../.state/output/recordings/gcs} # gs://bucket/prefix
  hub: ${RECORDINGS_HUB:-../../.state/output/recordings/hub} # hf://datasets/owner/name
airflow: {pool: shardmill, tasks: 2}
