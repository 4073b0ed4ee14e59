"""The web pages: the report, the rows of last night, and the verdicts of several datasets."""
