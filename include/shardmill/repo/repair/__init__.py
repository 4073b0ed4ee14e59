"""Rebuilding a damaged head or log from what is left. Nothing here deletes a file."""
