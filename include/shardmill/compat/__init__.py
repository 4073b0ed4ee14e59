"""All that knows what an earlier release stored. Each module is called from the layer whose data it concerns."""
