"""Large columns of lists of numbers, such as tensors, whose pages shardmill makes and reads itself."""
