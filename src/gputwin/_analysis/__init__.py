"""Reading traces of an allocator, replaying them, and explaining them. No torch."""
