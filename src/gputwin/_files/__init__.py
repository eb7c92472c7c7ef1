"""A run's temporary folder, and keeping a dry run's writes away from the user's files."""
