"""What a dataset holds and how it is doing: `status`, `report`, `inspect`, `show` and `tokens`."""
