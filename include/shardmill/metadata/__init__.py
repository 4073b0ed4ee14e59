"""What a dataset stores besides its shards: the head, manifests and the card, and where they lie."""
