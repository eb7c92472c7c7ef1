"""The compiled half of the bridge. `build.load` makes it importable as `bridge`."""
