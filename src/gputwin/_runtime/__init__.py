"""Policy that is the same on every driver: devices, streams, memory and random state."""
