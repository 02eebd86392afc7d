"""The steps of a schedule, one file for each kind of node."""
