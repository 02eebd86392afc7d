"""The kernels, in numba. Only the process that builds them imports this package.

They allocate nothing and know nothing of any model. Each checks what a caller could have influenced before it reads.
"""
