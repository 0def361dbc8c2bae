"""The parts of attention."""
