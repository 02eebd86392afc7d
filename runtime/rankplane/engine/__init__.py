"""Runs for each request. It trusts what the compiler wrote, and imports nothing from it."""
