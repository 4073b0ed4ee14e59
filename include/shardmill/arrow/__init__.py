"""Arrow tables as shardmill holds them: their schemas, sizes and digests, and the one safe way to select rows."""
