"""Programs for those who work on gputwin. None is installed with it."""
