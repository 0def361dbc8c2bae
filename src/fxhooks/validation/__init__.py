"""``validate`` and ``compare``: two modules, run from the same state and set side by side."""
