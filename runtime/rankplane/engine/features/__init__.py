"""Reads fields, and runs compiled feature routines on them."""
