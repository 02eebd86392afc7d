"""A release's way from the spec to stable, and the snapshot changes that take turns with it."""
