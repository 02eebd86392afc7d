import os

# The kernels, in this process and in every pod that a test starts, then check each index that they use.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")


def pytest_sessionstart():
    """Built before any test's clock runs."""
    from rankplane.kernels import library

    library.load()
