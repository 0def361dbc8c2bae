"""Per-sample gradients of each linear layer, from its input and its output's gradient."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import fxhooks

torch.manual_seed(0)
model = fxhooks.symbolic_trace(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)))
samples, targets = torch.randn(4096, 4), torch.randn(4096, 1)
parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}


def loss(parameters, sample, target):
    return (functional_call(model, parameters, (sample,)) - target).square().sum()


run = fxhooks.capture(model, nn.Linear, fn=loss, grads=True)
losses, io = vmap(run, in_dims=(None, 0, 0))(parameters, samples, targets)

# For y = Wx + b, one sample's gradient of W is the outer product of dL/dy and x.
gradients = {}
for path, seen in io.items():
    gradients[f"{path}.weight"] = torch.einsum("no,ni->noi", seen["grad_output"], seen["input"])
    gradients[f"{path}.bias"] = seen["grad_output"]

expected = vmap(grad(loss), in_dims=(None, 0, 0))(parameters, samples, targets)
torch.testing.assert_close(gradients, expected)
for name, gradient in gradients.items():
    print(f"{name}: {list(gradient.shape)}, equal to vmap(grad(loss))")
