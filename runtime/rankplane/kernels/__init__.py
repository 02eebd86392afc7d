"""The loops that a request spends its time in. `source/` is their Python, and `library` runs its machine code."""
