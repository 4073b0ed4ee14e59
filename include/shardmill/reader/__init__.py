"""Reading a dataset back: scans, training batches, a disk cache, and pull."""
