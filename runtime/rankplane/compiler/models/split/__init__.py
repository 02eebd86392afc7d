"""Rewrites a model as a request part, an item part and a candidate part.

`probe` learns each tensor's shape by running the model. `translate` then walks its nodes, and tracks every tensor as
an array of references to `elements`, each of which has a scope. Moving data about only rearranges references.
`algebra` does the arithmetic scope by scope, `assemble` turns references back into tensors where a node needs them,
and `parts` cuts the resulting graph in three.
"""
