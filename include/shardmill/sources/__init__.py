"""Where the rows of a run come from: a generator, input files, a folder of media, or memory."""
