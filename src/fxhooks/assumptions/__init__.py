"""What a graph assumes about its model and its surroundings, and checking that quickly."""
