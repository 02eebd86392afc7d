"""From features.yaml to routines for the kernels."""
