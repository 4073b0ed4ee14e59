"""Other people's files: finding them, reading their layout, and parsing them."""
