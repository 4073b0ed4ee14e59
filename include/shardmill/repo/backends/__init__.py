"""How a commit is made in each family of storage."""
