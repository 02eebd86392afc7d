"""Runs at load: it validates, explains mistakes, and writes the data that the engine runs."""
