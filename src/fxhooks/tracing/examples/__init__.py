"""Running real code on example values, without changing anything."""
