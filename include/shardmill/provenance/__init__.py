"""What a partition is made from: which inputs it takes, and whether they or its spec have changed since."""
