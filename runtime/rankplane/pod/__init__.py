"""What rankers and towers share: the process, its admin API, and the lifecycle that follows an assignment."""

import os

# Before numpy loads. It is not set in `rankplane` itself, which users import beside their own numerical code.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
