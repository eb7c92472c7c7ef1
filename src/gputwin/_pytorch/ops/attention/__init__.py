"""Scaled dot-product attention: the choice of a backend, and a module for each backend."""
