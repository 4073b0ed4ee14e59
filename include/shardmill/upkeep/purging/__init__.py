"""Destroying every stored copy of deleted rows."""
