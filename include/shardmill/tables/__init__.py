"""Arrow tables as shardmill holds them: their schemas, plain form, sizes and digests."""
