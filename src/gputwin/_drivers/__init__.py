"""Primitives of a GPU driver, real or virtual. Policy lives above, in the runtime."""
