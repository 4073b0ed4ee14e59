"""Changing the columns of a live dataset."""
