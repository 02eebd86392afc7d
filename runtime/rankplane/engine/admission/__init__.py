"""Decides when a request runs, and at which level."""
