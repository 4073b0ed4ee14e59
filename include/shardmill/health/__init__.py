"""One assessment of a dataset, which `status`, the weekly audit and `report` show. It includes that of `verify`."""
