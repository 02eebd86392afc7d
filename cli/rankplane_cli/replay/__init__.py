"""Judges one release against another offline, by running it in shadow in a real ranker process."""
