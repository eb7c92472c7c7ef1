"""What only a real GPU can tell, and its comparison with gputwin."""
