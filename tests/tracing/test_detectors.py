"""One test for each thing that the tracer has to notice, which fails if it stops noticing.

The tests compare with eager, and also require that the tracer follows the code, unless they say
that a module may become a leaf.
"""

import collections
import contextlib
import functools
import io
import logging
import math
import os
import random
import sys
import time
import types
import warnings

import einops
import numpy as np
import pytest
import torch
from harness import CONTEXT, Remark, assert_alike, history
from numpy.random import sample
from support import module
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxhooks

VARIABLE = "FXHOOKS_TEST_GAIN"
WEIGHT = torch.ones(4)
SEEN = []
GAIN = COUNT = 0


class Settings:
    gain = calls = 0


def reset_surroundings():
    global GAIN, COUNT, WEIGHT
    GAIN, COUNT, WEIGHT = 2, 0, torch.ones(4)
    Settings.gain, Settings.calls = 2, 0
    SEEN.clear()
    os.environ[VARIABLE] = "2"


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv(VARIABLE, "2")


def surroundings(model):
    return GAIN, COUNT, WEIGHT, SEEN, Settings.calls


FIRST = torch.arange(12.0).view(3, 4) / 8 - 0.25
INPUTS = (FIRST, -FIRST, FIRST + 1)
OTHER_BATCHES = (FIRST, FIRST[:2], FIRST.repeat(2, 1))


def compare(
    build,
    *,
    examples=(False, True),
    change=lambda model: None,
    inputs=INPUTS,
    around=lambda index: contextlib.nullcontext(),
    may_refuse=False,
    may_be_leaf=False,
    **options,
):
    """Assert that a trace of ``build()`` behaves as another ``build()`` does in eager.

    ``change`` comes before the second call. Calling a module whole would always pass, so the
    tracer must not do that unless ``may_be_leaf``, or the options ask for it.
    """

    def build_afresh():
        reset_surroundings()
        return build()

    def call(index, model, runner):
        if index == 1:
            change(model)
        x = inputs[index].clone()
        with around(index):
            return runner(x), x

    steps = [functools.partial(call, index) for index in range(len(inputs))]
    run = functools.partial(history, build_afresh, steps=steps, look=surroundings, hooks_root=True)
    want, _ = run(lambda model: model)
    for has_examples in examples:
        given = inputs[0].clone() if has_examples else None
        with contextlib.suppress(fxhooks.FxHooksError) if may_refuse else contextlib.nullcontext():
            got, traced = run(
                functools.partial(fxhooks.symbolic_trace, example_args=given, **options)
            )
            assert_alike(got, want, exact=True)
            assert not got[1].fell_back  # the call that was traced has no excuse to leave the graph
            graphs, asked_for = fxhooks.explain(traced).graphs, options.get("leaf_modules", ())
            leaves = [traced.get_submodule(path) for graph in graphs for path in graph.leaves]
            assert may_be_leaf or all(isinstance(each, asked_for) for each in leaves)


def in_root(forward, members=dict, **options):
    """The root cannot be kept whole, so there the tracer has to follow the code."""
    compare(lambda: module(forward, fc=nn.Linear(4, 4), **members()), **options)


def in_child(forward, members=dict, **options):
    compare(lambda: nn.Sequential(module(forward, fc=nn.Linear(4, 4), **members())), **options)


def in_leaf(forward, members=dict, **options):
    """For code that no graph can hold: the tracer has to notice it, and call the child whole."""
    in_child(forward, members, may_be_leaf=True, **options)


def traced_child(forward, **members):
    return fxhooks.symbolic_trace(nn.Sequential(module(forward, **members)), example_args=FIRST)


class Leaf(nn.Module):
    """The tests that need a child to be called whole pass ``leaf_modules=Leaf``."""

    def __init__(self):
        super().__init__()
        self.steps = 0


def leaf(forward):
    return lambda: {"leaf": type("Child", (Leaf,), {"forward": forward})()}


# Settings of PyTorch and of the process


def test_sdpa_kernel():
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            y = self.fc(x)[None, None]
            return F.scaled_dot_product_attention(y, y, y)

    in_child(forward)


def test_setter_of_a_backend():
    def forward(self, x):
        torch.set_float32_matmul_precision("high")
        y = self.fc(x)
        torch.set_float32_matmul_precision("highest")
        return y

    in_leaf(forward)


def test_setter_that_goes_through_torch_function():
    def forward(self, x):
        torch._C._set_grad_enabled(False)
        y = self.fc(x)
        torch._C._set_grad_enabled(True)
        return x + y

    in_leaf(forward)


@pytest.mark.parametrize(
    "region",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.set_grad_enabled(False),
        lambda: torch.autocast("cpu"),
    ],
)
def test_region(region):
    def forward(self, x):
        with region():
            y = self.fc(x)
        return self.fc(x) + y

    in_root(forward)


def test_grad_mode_switched_without_a_region():
    def forward(self, x):
        torch.set_grad_enabled(False)
        y = self.fc(x)
        torch.set_grad_enabled(True)
        return self.fc(x) + y

    in_root(forward)


def test_branch_on_grad_mode():
    def forward(self, x):
        return x * 2 if torch.is_grad_enabled() else x

    in_child(forward, around=lambda index: torch.set_grad_enabled(index != 1))


def test_branch_on_autocast():
    def forward(self, x):
        return x * 2 if torch.is_autocast_enabled("cpu") else x

    in_child(forward, around=lambda index: torch.autocast("cpu", enabled=index == 1))


def test_default_dtype():
    @contextlib.contextmanager
    def doubles(index):
        torch.set_default_dtype(torch.float64 if index == 1 else torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    in_root(lambda self, x: x.to(torch.get_default_dtype()), around=doubles)


def test_query_inside_a_region_is_no_assumption_on_the_caller():
    def forward(self, x):
        with torch.no_grad():
            return x * 2 if torch.is_grad_enabled() else x

    in_root(forward)


def test_environment_variable():
    in_child(
        lambda self, x: x * int(os.environ[VARIABLE]),
        change=lambda model: os.environ.update({VARIABLE: "3"}),
    )


def test_context_variable_around_a_leaf():
    def forward(self, x):
        token = CONTEXT.set(5)
        try:
            return self.leaf(x)
        finally:
            CONTEXT.reset(token)

    in_child(forward, leaf(lambda self, x: x * CONTEXT.get()), leaf_modules=Leaf)


def test_context_variable_around_a_hook():
    def forward(self, x):
        token = CONTEXT.set(5)
        try:
            return self.hooked(x)
        finally:
            CONTEXT.reset(token)

    def members():
        hooked = nn.Tanh()
        hooked.register_forward_hook(lambda _, args, out: out * CONTEXT.get())
        return {"hooked": hooked}

    in_child(forward, members)


# Clocks and random numbers


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time_ns(),
        lambda: time.perf_counter_ns(),
        lambda: time.monotonic_ns(),
        lambda: int.from_bytes(os.urandom(7), "little"),
    ],
)
def test_clock_or_entropy_is_read_at_each_call(read):
    traced = traced_child(lambda self, x: torch.full_like(x, read(), dtype=torch.int64))
    first = traced(FIRST)
    time.sleep(0.02)
    assert not torch.equal(traced(FIRST), first)


def test_logging_may_read_the_clock():
    logger = logging.Logger("unattached")
    logger.addHandler(logging.NullHandler())

    def forward(self, x):
        logger.warning("forward runs")
        return x + 1

    in_root(forward)


def test_python_random():
    in_leaf(lambda self, x: x * random.random())


def test_own_python_generator():
    in_leaf(lambda self, x: x * self.rng.random(), lambda: {"rng": random.Random(1)})


def test_numpy_random():
    in_leaf(lambda self, x: x * np.random.rand())
    in_leaf(lambda self, x: x * sample())  # a function, where rand is a method


def test_own_numpy_generator():
    in_leaf(lambda self, x: x * self.rng.random(), lambda: {"rng": np.random.default_rng(1)})


def test_seeded_generator():
    def forward(self, x):
        self.rng.manual_seed(1)
        return x + torch.rand(4, generator=self.rng)

    in_leaf(forward, lambda: {"rng": torch.Generator().manual_seed(1)})


def test_manual_seed():
    def forward(self, x):
        torch.manual_seed(5)
        return x + torch.rand(4)

    in_root(forward)


def test_random_tensor_that_no_input_leads_to():
    in_root(lambda self, x: x + torch.randperm(4))


def test_branch_on_a_random_tensor():
    in_leaf(lambda self, x: x * 2 if torch.rand(1) > 0.5 else x, inputs=INPUTS * 3)


# Python state that forward writes


def test_write_to_a_global():
    def forward(self, x):
        global COUNT
        COUNT += 1
        return x

    in_leaf(forward)


def test_write_to_a_nonlocal():
    def build():
        count = 0

        def forward(self, x):
            nonlocal count
            count += 1
            return x * count

        return nn.Sequential(module(forward))

    compare(build, may_be_leaf=True)


def test_write_to_a_global_container():
    in_leaf(lambda self, x: SEEN.append(1) or x)


def test_write_to_a_class():
    def forward(self, x):
        Settings.calls += 1
        return x

    in_leaf(forward)


def test_write_to_the_modules_own_class():
    def build():
        class Counting(nn.Module):
            _calls = 0

            def forward(self, x):
                type(self)._calls += 1
                return x * type(self)._calls

        return nn.Sequential(Counting())

    compare(build, may_be_leaf=True)


def test_write_to_a_default_argument():
    def build():
        def forward(self, x, seen=[]):  # noqa: B006
            seen.append(1)
            return x * len(seen)

        return nn.Sequential(module(forward))

    compare(build, may_be_leaf=True)


def test_write_to_an_attribute():
    def forward(self, x):
        self.steps += 1
        self.last = x
        return x * self.steps

    in_child(forward, lambda: {"steps": 0})


def test_write_to_an_attribute_of_another_module():
    in_child(lambda self, x: setattr(self.fc, "ran", True) or x)


def test_write_past_setattr():
    in_leaf(lambda self, x: object.__setattr__(self, "ran", True) or x)


def test_write_through_the_dict_of_another_module():
    in_leaf(lambda self, x: vars(self.fc).update(ran=True) or x)


def test_read_through_the_dict_of_a_module():
    in_child(
        lambda self, x: x * vars(self).get("gain", 1),
        lambda: {"gain": 2},
        change=lambda model: setattr(model[0], "gain", 3),
    )


def test_write_to_a_table_of_members():
    def forward(self, x):
        return torch.func.functional_call(self.fc, {"bias": x[0]}, (x,))

    in_child(forward)


def test_read_of_what_a_leaf_has_written():
    def count(self, x):
        self.steps += 1
        return x

    in_child(lambda self, x: self.leaf(x) * self.leaf.steps, leaf(count))


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (list, lambda state: state.append(1)),
        (set, lambda state: state.add(len(state))),
        (collections.deque, lambda state: state.append(1)),
        (lambda: np.zeros(2), lambda state: np.add(state, 1, out=state)),
        (types.SimpleNamespace, lambda state: setattr(state, "ran", True)),
        (lambda: {"inner": []}, lambda state: state["inner"].append(1)),
    ],
)
def test_write_to_an_object_that_the_module_holds(make, write):
    def forward(self, x):
        write(self.state)
        return x

    in_leaf(forward, lambda: {"state": make()})


def test_clear_of_a_list_that_is_empty_while_tracing():
    in_leaf(lambda self, x: SEEN.clear() or x, change=lambda model: SEEN.append(1))


def test_clear_of_a_list_that_hooks_fill():
    def forward(self, x):
        self.seen.clear()
        return self.fc(x)

    def fill(model):
        model[0].fc.register_forward_hook(lambda *_: model[0].seen.append(1))

    in_leaf(forward, lambda: {"seen": []}, change=fill)


def test_write_that_is_undone_after_a_leaf_has_seen_it():
    def forward(self, x):
        SEEN.append(1)
        y = self.leaf(x)
        SEEN.pop()
        return y

    in_leaf(forward, leaf(lambda self, x: x * len(SEEN)), leaf_modules=Leaf)


def test_iterator():
    in_leaf(lambda self, x: x * next(self.steps), lambda: {"steps": iter(range(1, 9))})


def test_function_that_assigns_to_a_nonlocal_inside_a_leaf():
    def forward(self, x):
        gain = 1

        def raise_gain():
            nonlocal gain
            gain = 3

        return self.leaf(x, raise_gain) * gain

    in_leaf(forward, leaf(lambda self, x, callback: callback() or x), leaf_modules=Leaf)


def test_print_and_warn_at_each_call():
    def forward(self, x):
        print("forward runs")
        warnings.warn("old", Remark, stacklevel=1)
        return x + 1

    in_root(forward)


def test_array_that_shares_memory_with_a_tensor():
    def forward(self, x):
        array = np.zeros(4, dtype=np.float32)
        shift = torch.from_numpy(array)
        y = x + shift
        array += 1
        return y + shift

    in_leaf(forward)


def test_tensor_from_an_array_is_new_at_each_call():
    in_root(lambda self, x: torch.from_numpy(np.zeros((3, 4), dtype=np.float32)).add_(x))


# Python state that changes between calls


def test_changed_global():
    in_child(lambda self, x: x * GAIN, change=lambda model: globals().update(GAIN=3))


def test_replaced_global_tensor():
    in_child(lambda self, x: x * WEIGHT, change=lambda model: globals().update(WEIGHT=WEIGHT * 3))


def test_changed_class_attribute():
    in_child(lambda self, x: x * Settings.gain, change=lambda model: setattr(Settings, "gain", 3))


def test_changed_class_attribute_that_is_read_through_an_instance():
    in_child(
        lambda self, x: x * self.settings.gain,
        lambda: {"settings": Settings()},
        change=lambda model: setattr(Settings, "gain", 3),
    )


def test_changed_attribute_of_the_modules_own_class():
    class Scale(nn.Module):
        def forward(self, x):
            return x * type(self).gain

    def build():
        Scale.gain = 2
        return nn.Sequential(Scale())

    compare(build, change=lambda model: setattr(Scale, "gain", 3))


def test_changed_object_in_a_closure():
    options = {}

    def members():
        options["gain"] = 2
        return {}

    in_child(lambda self, x: x * options["gain"], members, change=lambda _: options.update(gain=3))


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        (lambda self, x: x * self.gain, lambda child: setattr(child, "gain", 3)),
        (lambda self, x: x * getattr(self, "new", 2), lambda child: setattr(child, "new", 3)),
        (lambda self, x: x * 2 if self.training else x, lambda child: child.eval()),
        (lambda self, x: self.layers(x), lambda child: child.layers.append(nn.Tanh())),
        (lambda self, x: self.alias(x), lambda child: setattr(child, "alias", nn.Tanh())),
        (
            lambda self, x: x if self.fc.bias is None else x + 1,
            lambda child: setattr(child.fc, "bias", None),
        ),
        (
            lambda self, x: x * isinstance(self.layers[0], nn.ReLU),
            lambda child: child.layers.add_module("0", nn.Tanh()),
        ),
        (
            lambda self, x: x * (type(self.layers[0]) is nn.ReLU),
            lambda child: child.layers.add_module("0", nn.Tanh()),
        ),
        (lambda self, x: x, lambda child: setattr(type(child), "forward", lambda self, x: -x)),
    ],
)
def test_changed_module(forward, change):
    def build():
        fc, layers = nn.Linear(4, 4), nn.Sequential(nn.ReLU())
        return nn.Sequential(module(forward, fc=fc, alias=fc, layers=layers, gain=2))

    compare(build, change=lambda model: change(model[0]))


def test_hook_on_a_module_that_has_no_shims():
    model = nn.Sequential(module(lambda self, x: x + 1))
    traced = fxhooks.symbolic_trace(model, hookable=[])
    model[0].register_forward_hook(lambda _, args, out: -out)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxhooks.EagerFallbackWarning)
        assert torch.equal(traced(FIRST), model(FIRST))


# Questions that a proxy cannot answer by itself


@pytest.mark.parametrize(
    "question",
    [
        lambda x: isinstance(x, torch.Tensor) and not isinstance(x, tuple),
        lambda x: type(x) is torch.Tensor,
        lambda x: not callable(x),
        lambda x: not hasattr(x, "keys"),
    ],
)
def test_builtin_that_asks_what_a_value_is(question):
    in_root(lambda self, x: x * 2 if question(x) else x)


def test_len_of_a_tensor_stays_symbolic():
    in_root(lambda self, x: x / len(x), inputs=OTHER_BATCHES)


def test_class_attribute_of_a_value():
    in_child(lambda self, x: x * 2 if x.__class__ is torch.Tensor else x)


def test_match_on_a_value():
    def forward(self, x):
        match x:
            case torch.Tensor():
                return x * 2
        return x

    in_child(forward)


def test_singledispatch():
    double = functools.singledispatch(lambda value: value)
    double.register(torch.Tensor, lambda value: value * 2)
    in_child(lambda self, x: double(x))


def test_is_none_on_the_result_of_a_leaf():
    def forward(self, x):
        return x * 2 if self.leaf(x) is None else x

    in_child(forward, leaf(lambda self, x: None), leaf_modules=Leaf)


def test_is_none_on_a_variable():
    def forward(self, x):
        y = self.leaf(x)
        z = x * 2
        return z if y is None else x

    in_child(forward, leaf(lambda self, x: None), leaf_modules=Leaf)


def test_is_true_on_a_computed_flag():
    in_child(lambda self, x: x * 2 if x.is_floating_point() is True else x)


def test_is_true_in_a_helper():
    def choose(x, flag):
        return x * 2 if flag is True else x

    in_child(lambda self, x: choose(x, x.is_floating_point()))


def test_is_on_a_dtype():
    in_child(lambda self, x: x * 2 if x.dtype is torch.float32 else x)


def test_is_on_a_dtype_in_a_helper():
    def choose(x, dtype):
        return x * 2 if dtype is torch.float32 else x

    in_child(lambda self, x: choose(x, x.dtype))


def test_is_between_two_values():
    def forward(self, x):
        y = self.same(x)
        return x * 2 if y is x else x

    in_child(forward, lambda: {"same": nn.Identity()})


def test_is_between_tied_weights():
    def members():
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        return {"first": first, "second": second}

    in_child(lambda self, x: x * 2 if self.first.weight is self.second.weight else x, members)


def test_handler_of_an_operation():
    def forward(self, x):
        try:
            return x.view(3, 4) * 2
        except RuntimeError:
            return x

    in_leaf(forward, inputs=OTHER_BATCHES)


def test_handler_that_swallows_the_tracers_own_error():
    def is_positive(x):
        with contextlib.suppress(Exception):
            return bool(x.sum() > 0)

    in_leaf(lambda self, x: x * 2 if is_positive(x) else x)


# Decisions


def test_branch_on_data():
    in_leaf(lambda self, x: x * 2 if x.sum() > 0 else x)


def test_branch_on_a_size_that_follows_data():
    in_leaf(lambda self, x: x * 2 if x[x > 0].shape[0] > 5 else x)


def test_branch_on_a_number_that_a_leaf_has_read_from_data():
    members = leaf(lambda self, x: int((x > 0).sum()))
    in_leaf(lambda self, x: x * 2 if self.leaf(x) > 5 else x, members, leaf_modules=Leaf)


def test_branch_on_how_a_tensor_is_laid_out():
    inputs = (FIRST, FIRST.T.contiguous().T, FIRST)
    in_leaf(lambda self, x: x * 2 if x.is_contiguous() else x, inputs=inputs)
    in_root(lambda self, x: x * 2 if x.is_contiguous() else x, examples=[True])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * 2 if x.shape[0] > 2 else x,
        lambda self, x: x * int(x.shape[0]),
        lambda self, x: sum(row for row in x),
        lambda self, x: x * [1, 2, 3, 4, 5, 6, 7][x.shape[0]],
        lambda self, x: x * int(f"{x.shape[0]}"),
    ],
)
def test_decision_by_a_size_is_guarded(forward):
    in_root(forward, inputs=OTHER_BATCHES, examples=[True], may_refuse=True)


# Calls that have to be caught


@pytest.mark.parametrize("name", ["zeros", "ones", "empty", "rand", "randn"])
def test_factory_that_is_given_sizes_one_by_one(name):
    make = {
        "zeros": lambda n: torch.zeros(n, 4),
        "ones": lambda n: torch.ones(n, 4),
        "empty": lambda n: torch.empty(n, 4).fill_(2),
        "rand": lambda n: torch.rand(n, 4),
        "randn": lambda n: torch.randn(n, 4),
    }[name]
    in_root(lambda self, x: x + make(x.shape[0]), inputs=OTHER_BATCHES)


def test_finfo():
    in_root(lambda self, x: x + torch.finfo(x.dtype).eps)


def test_math():
    in_root(lambda self, x: x * math.sqrt(x.shape[0]), inputs=OTHER_BATCHES)


def test_function_in_a_closure():
    root = math.sqrt
    in_root(lambda self, x: x * root(x.shape[0]), inputs=OTHER_BATCHES)


def test_function_that_forward_imports():
    def forward(self, x):
        from math import sqrt

        return x * sqrt(x.shape[0])

    in_root(forward, inputs=OTHER_BATCHES)


def test_first_import_of_a_module_is_no_part_of_forward(tmp_path, monkeypatch):
    source = "import time\nfrom math import sqrt\nLOADED = time.time()\n"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def forward(self, x):
        import imported_late  # noqa: F401

        return x * math.sqrt(4)

    try:
        assert torch.equal(fxhooks.symbolic_trace(module(forward))(FIRST), FIRST * 2)
        assert sys.modules["imported_late"].sqrt is math.sqrt
    finally:
        sys.modules.pop("imported_late", None)


def test_einops():
    def forward(self, x):
        sizes = einops.parse_shape(x, "b _")
        return einops.rearrange(x.flatten(), "(b c) -> c b", **sizes)

    in_root(forward, inputs=OTHER_BATCHES)


@fx.wrap
def sign_of_sum(x):
    return 1 if x.sum() > 0 else -1


def test_wrapped_function():
    in_root(lambda self, x: x * sign_of_sum(x))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverse.apply
FUNCTIONS = {"reverse": Reverse.apply}


def test_autograd_function():
    in_root(lambda self, x: Reverse.apply(self.fc(x)))


def test_autograd_function_under_another_name():
    in_root(lambda self, x: reverse(self.fc(x)))


def test_autograd_function_in_a_container():
    in_leaf(lambda self, x: FUNCTIONS["reverse"](self.fc(x)))


def test_checkpoint_runs_its_function_again_in_backward():
    def forward(self, x):
        return checkpoint(lambda y: self.fc(y).sin(), x, use_reentrant=False)

    in_root(forward)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_script_function():
    @torch.jit.script
    def scripted(x):
        return x if x.sum() > 0 else -x

    in_root(lambda self, x: scripted(x))


def test_check_of_a_size():
    def forward(self, x):
        torch._check(x.shape[0] > 2)
        return x + 1

    traced = fxhooks.symbolic_trace(module(forward))
    assert torch.equal(traced(FIRST), FIRST + 1)
    with pytest.raises(RuntimeError, match="shape.0. > 2.*failed"):
        traced(FIRST[:2])


@functools.cache
def total_of(size):
    return torch.zeros(size)


def test_cached_function_gives_the_same_tensor_at_each_call():
    in_root(
        lambda self, x: total_of(4).add_(x[0]) + 0,
        lambda: total_of.cache_clear() or {},
    )


def test_cached_method():
    class Ramp(nn.Module):
        @functools.cache  # noqa: B019
        def ramp(self, size):
            return torch.arange(size)

        def forward(self, x):
            return x + self.ramp(x.shape[0])[:, None]

    compare(Ramp, inputs=OTHER_BATCHES)


def test_operation_whose_result_is_unused_survives_dead_code_elimination():
    def forward(self, x):
        y = x + 1
        y.view(-1).mul_(2)
        return y

    model = module(forward)
    traced = fxhooks.symbolic_trace(model)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert torch.equal(traced(FIRST), model(FIRST))


# Modules and their edges


def test_module_with_its_own_call():
    class Shifted(nn.Module):
        def __call__(self, x):
            return super().__call__(x * 2) + 1

        def forward(self, x):
            return x.sin()

    compare(lambda: nn.Sequential(Shifted()), leaf_modules=Shifted)
    compare(lambda: nn.Sequential(Shifted()), may_be_leaf=True)


def test_hook_on_a_module_that_forward_makes():
    def forward(self, x):
        made = nn.Tanh()
        made.register_forward_hook(lambda _, args, out: -out)
        return made(x)

    in_leaf(forward)


def test_module_outside_the_model():
    def double(model):
        with torch.no_grad():
            model.outside[0].weight.mul_(2)
        model.outside[0].register_forward_hook(lambda _, args, out: -out)

    def members():
        return {"outside": [nn.Linear(4, 4)]}

    in_root(lambda self, x: self.outside[0](x), members, change=double)


def test_method_of_a_child_that_cannot_be_traced():
    class Helper(nn.Module):
        def flip(self, x):
            return x if x.sum() > 0 else -x

    in_root(lambda self, x: self.helper.flip(x), lambda: {"helper": Helper()}, may_be_leaf=True)


def test_list_that_a_leaf_changes():
    def overwrite(self, items):
        items[0] = items[0] * 2

    def forward(self, x):
        items = [x]
        self.leaf(items)
        return items[0]

    in_root(forward, leaf(overwrite), leaf_modules=Leaf)


def test_list_that_a_child_changes_is_what_its_hook_sees():
    def grow(self, items):
        items.append(items[0] * 2)
        return items[0]

    def watch(model):
        model.leaf.register_forward_hook(lambda _, args, out: out * len(args[0]))

    in_root(lambda self, x: self.leaf([x]), leaf(grow), change=watch)


def test_failed_attempt_leaves_the_callers_list_as_it_was():
    def grow(self, items):
        items.append(items[0] * 2)
        return items[0] if items[0].sum() > 0 else -items[0]

    def forward(self, x):
        items = [x]
        return self.leaf(items) * len(items)

    in_root(forward, leaf(grow), examples=[True], may_be_leaf=True)


# Running on the examples leaves no mark


def test_examples_do_not_change_weights():
    def forward(self, x):
        self.fc.weight.data.mul_(0.5)
        return self.fc(x)

    in_root(forward)


def test_examples_do_not_change_buffers():
    in_root(lambda self, x: self.norm(x), lambda: {"norm": nn.BatchNorm1d(4)})


def test_examples_do_not_change_a_global_tensor():
    members = leaf(lambda self, x: x * WEIGHT.add_(1))
    in_root(lambda self, x: self.leaf(x + WEIGHT), members, leaf_modules=Leaf)


def test_examples_are_not_changed():
    example = FIRST.clone()
    fxhooks.symbolic_trace(lambda x: x.add_(1), example_args=example)
    assert torch.equal(example, FIRST)


@pytest.mark.parametrize(
    "draw", [lambda x: F.dropout(x, 0.5), lambda x: torch.native_dropout(x, 0.5, True)[0]]
)
def test_examples_draw_no_random_numbers(draw):
    in_root(lambda self, x: draw(x))


def test_examples_fire_no_hooks():
    def members():
        hooked = nn.Tanh()
        hooked.register_forward_hook(lambda *_: calls.write("fired"))
        return {"hooked": hooked}

    calls = io.StringIO()
    fxhooks.symbolic_trace(module(lambda self, x: self.hooked(x), **members()), example_args=FIRST)
    assert not calls.getvalue()


def test_leaf_that_runs_on_the_examples_prints_nothing_and_keeps_its_state():
    def noisy(self, x):
        print("leaf runs")
        self.steps += 1
        SEEN.append(random.random() + np.random.rand())
        return x

    in_root(lambda self, x: self.leaf(x), leaf(noisy), leaf_modules=Leaf)


def test_leaf_that_runs_on_the_examples_does_not_see_the_tracer():
    def ask(self, x):
        return 1 if fx._symbolic_trace.is_fx_symbolic_tracing() else 2

    def forward(self, x):
        return x * int(self.leaf(x))

    in_root(forward, leaf(ask), leaf_modules=Leaf, examples=[True])
