"""Python values and module trees: walking, comparing, copying and selecting them."""
