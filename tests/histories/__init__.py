"""Seeded histories of a user with a drop folder, through the public API. See docs/development.md."""
