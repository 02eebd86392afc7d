"""The typed resources. The chart's CRDs are generated from them."""
