"""Every private name of PyTorch and einops that fxhooks uses, by topic."""
