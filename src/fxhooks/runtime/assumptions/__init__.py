"""What a graph takes for granted, and how that is checked before it runs."""
