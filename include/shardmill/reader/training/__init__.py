"""An epoch: the order of its rows, how ranks and workers share them, and how it resumes."""
