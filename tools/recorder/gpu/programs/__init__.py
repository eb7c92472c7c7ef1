"""Real models at real sizes. Each program builds one, and returns a function that makes a step."""
