"""Reading a dataset back: scans, single rows and training batches, over one index of row groups."""
