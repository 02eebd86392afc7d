"""The rankplane command."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in a pod
