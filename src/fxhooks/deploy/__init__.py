"""Running hooked models from C++."""
