"""The private names of PyTorch that running a trace needs."""

import torch

without_function_modes = torch._C.DisableTorchFunction
