"""Node names and the feature extractor."""
