"""fxhooks::Hooked, against Python's hooks on the same weights. See cpp/hooked_cases.cpp."""

import pytest
import torch
from deploy.cpp_programs import Events, case_names, run, set_weights, wave
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


@pytest.mark.parametrize("case", case_names("hooked_cases.cpp", "check_"))
def test_case(built, case):
    run(built / "cases", case)


@pytest.mark.parametrize("case", case_names("hooked_cases.cpp", "twin_"))
def test_cpp_does_as_python_does(built, case):
    event = Events()
    globals()[case](event)
    event.assert_printed(run(built / "cases", case))


def log_gradients(event, name, parameters=1):
    def hook(module, grad_input, grad_output):
        # C++ has a place for each parameter of forward, given or not.
        event(f"{name} grad_input", [*grad_input, *[None] * (parameters - len(grad_input))])
        event(f"{name} grad_output", grad_output)

    return hook


def log_all(event, name, module):
    module.register_forward_pre_hook(lambda _, args: event(f"{name} pre", args))
    module.register_forward_hook(lambda _, args, out: event(f"{name} post", [*args, out]))
    module.register_full_backward_hook(log_gradients(event, name))


def log_parameter_gradients(event, module):
    for name, parameter in module.named_parameters():
        event(name, [parameter.grad])


def twin_replacing_hooks_in_a_sequential(event):
    first, act, last = net = set_weights(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))
    first.register_forward_pre_hook(lambda _, args: args[0] + 1)
    act.register_forward_hook(lambda _, args, out: out * 2)
    last.register_full_backward_hook(lambda _, grad_input, grad_output: (grad_input[0] * 3,))
    for name, module in {"first": first, "act": act, "last": last, "net": net}.items():
        log_all(event, name, module)
    act.register_forward_hook(lambda _, args, out: out - 1, prepend=True)
    for input_needs_grad in (True, False):
        x = wave(2, 3).requires_grad_(input_needs_grad)
        net(x).square().sum().backward()
        event("x", [x.grad])
        log_parameter_gradients(event, net)


def twin_several_arguments_and_results(event):
    class Mix(nn.Module):
        def forward(self, a, scale, b):
            return a * b * scale, a + b

    mix = Mix()
    mix.register_forward_pre_hook(lambda _, args: (args[0], args[1] + 1, args[2]))
    mix.register_forward_hook(lambda _, args, out: (out[0] + args[2], out[1]))
    mix.register_full_backward_hook(log_gradients(event, "mix"))
    for b_needs_grad in (True, False):
        a, b = wave(3).requires_grad_(), wave(3, phase=1).requires_grad_(b_needs_grad)
        product, total = mix(a, 2, b)
        event("outputs", [product, total])
        (product + total if b_needs_grad else product).sum().backward()
        event("gradients", [a.grad, b.grad])


def twin_struct_result(event):
    class Statistics(nn.Module):
        def forward(self, x):
            return x.mean(0), len(x), x.square()

    statistics = Statistics()
    statistics.register_forward_hook(lambda _, args, out: (-out[0], *out[1:]))
    statistics.register_full_backward_hook(log_gradients(event, "statistics"))
    x = wave(2, 3).requires_grad_()
    mean, _, square = statistics(x)
    (mean * square).sum().backward()
    event("x", [x.grad])


def twin_module_called_twice_and_double_backward(event):
    fc = set_weights(nn.Linear(3, 3))
    log_all(event, "fc", fc)
    x = wave(2, 3).requires_grad_()
    (gradient,) = torch.autograd.grad(fc(fc(x).tanh()).square().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    event("x", [gradient, x.grad])


def twin_hooks_changed_during_a_call(event):
    def change_hooks(module, args):
        for handle in handles:
            handle.remove()
        module.register_forward_pre_hook(lambda *_: event("added pre"))
        module.register_forward_hook(lambda *_: event("added post"))
        event("self")

    fc = nn.Linear(3, 3)
    handles = [
        fc.register_forward_pre_hook(change_hooks),
        fc.register_forward_pre_hook(lambda *_: event("sibling")),
        fc.register_forward_hook(lambda *_: event("later")),
        fc.register_full_backward_hook(lambda *_: event("backward")),
    ]
    for _ in range(2):
        fc(wave(2, 3).requires_grad_()).sum().backward()


def twin_lstm(event):
    lstm = set_weights(nn.LSTM(3, 2))
    lstm.register_forward_hook(lambda _, args, out: (out[0] + out[1][1], out[1]))
    lstm.register_full_backward_hook(log_gradients(event, "lstm", parameters=2))
    x = wave(4, 2, 3).requires_grad_()
    sequence, _ = lstm(x)
    sequence.sum().backward()
    event("result", [sequence, x.grad])
    log_parameter_gradients(event, lstm)
