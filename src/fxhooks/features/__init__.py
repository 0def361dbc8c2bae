"""Parts of a model as modules of their own: the feature extractor, and ``split``."""
