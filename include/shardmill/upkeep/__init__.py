"""Looking after a published dataset: checking, mending, copying and freeing space."""
