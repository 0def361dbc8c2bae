"""All that depends on a version of PyTorch or CPython."""
