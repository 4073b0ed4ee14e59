"""What any part needs while it runs: threads, stopping, scratch folders, progress and units."""
