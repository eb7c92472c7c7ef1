"""The `gputwin` command. Commands parse and delegate; `_reports` renders."""
