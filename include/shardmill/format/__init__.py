"""What is stored: records, paths, schemas and the dataset card. docs/format.md is the specification."""
