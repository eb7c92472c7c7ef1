"""One small module for each library or protocol that shares device memory."""
