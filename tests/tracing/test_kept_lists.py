"""A hook keeps a container that a module has returned, and changes it while the model reads it."""

import collections
import heapq
import types

import pytest
import torch
from support import assert_equal, assert_same, data, leaves_of, module
from torch import nn

import fxhooks


def over_a_variable(self, x):
    items = self.make(x)
    for each in items:
        x = self.step(x) + each
    return x


def over_the_call(self, x):
    for each in self.make(x):
        x = self.step(x) + each
    return x


def over_a_zip(self, x):
    for gain, each in zip(range(1, 9), self.make(x), strict=False):
        x = self.step(x) + gain * each
    return x


def over_a_helper(self, x):
    for each in (lambda: self.make(x))():
        x = self.step(x) + each
    return x


def in_a_comprehension(self, x):
    return sum([self.step(each) for each in self.make(x)])


def from_a_generator(self, x):
    for each in (2 * item for item in self.make(x)):
        x = self.step(x) + each
    return x


def with_next(self, x):
    items = iter(self.make(x))
    return self.step(next(items)) + sum(items)


def inside_a_tuple(self, x):
    both = self.make(x), 2
    return self.step(x) + sum(both[0])


def inside_an_object(self, x):
    out = types.SimpleNamespace(items=self.make(x))
    return self.step(x) + sum(out.items)


def left_of_a_plus(self, x):
    items = self.make(x)
    return sum(items + [self.step(x)])  # noqa: RUF005


def as_an_earlier_argument(self, x):
    return (lambda items, y: sum(items) + y)(self.make(x) if x is not None else [], self.step(x))


def inside_a_map(self, x):
    items = self.make(x)
    return sum(list(map(self.step, items)))


def replace_the_last(kept, y):
    kept[-1] = y * 3


def grow_once(kept, y):
    kept.extend([y * 3] if len(kept) < 4 else [])


def hooked(forward, make, change, is_leaf):
    model = module(forward, make=module(make), step=nn.Tanh())
    traced = fxhooks.symbolic_trace(model, example_args=data(), leaf_modules=["make"] * is_leaf)
    kept = []
    model.make.register_forward_hook(lambda _, args, output: kept.append(output))
    model.step.register_forward_hook(lambda _, args, output: change(kept[-1], output))
    return traced, model


@pytest.mark.parametrize("is_leaf", [False, True], ids=["flat", "leaf"])
@pytest.mark.parametrize("change", [replace_the_last, grow_once])
@pytest.mark.parametrize(
    "forward",
    [
        over_a_variable,
        over_the_call,
        over_a_zip,
        over_a_helper,
        in_a_comprehension,
        from_a_generator,
        with_next,
        inside_a_tuple,
        inside_an_object,
        left_of_a_plus,
        as_an_earlier_argument,
        inside_a_map,
    ],
)
def test_a_list(forward, change, is_leaf):
    traced, model = hooked(forward, lambda self, x: [x.sin(), x.cos(), -x], change, is_leaf)
    assert_same(traced, model, data())
    assert list(leaves_of(traced)) == ["make"] * is_leaf


@pytest.mark.parametrize("is_leaf", [False, True], ids=["flat", "leaf"])
@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_the_values_of_a_dict(cls, is_leaf):
    def forward(self, x):
        for each in self.make(x).values():
            x = self.step(x) + each
        return x

    def make(self, x):
        return cls(a=x.sin(), b=x.cos())

    traced, model = hooked(forward, make, lambda kept, y: kept.update(b=y * 3), is_leaf)
    assert_same(traced, model, data())


@pytest.mark.parametrize("is_leaf", [False, True], ids=["flat", "leaf"])
def test_the_values_of_a_dict_in_reverse(is_leaf):
    def forward(self, x):
        for each in reversed(self.make(x).values()):
            x = self.step(x) + each
        return x

    def make(self, x):
        return {"a": x.sin(), "b": x.cos()}

    traced, model = hooked(forward, make, lambda kept, y: kept.update(a=y * 3), is_leaf)
    assert_same(traced, model, data())


def test_an_object_that_the_caller_has_made_and_only_a_helper_reads():
    def inner(self, x, state):
        return self.step(x) + (lambda given: given.hidden)(state)

    def forward(self, x):
        return self.inner(x, types.SimpleNamespace(hidden=x.sin()))

    model, kept = module(forward, inner=module(inner, step=nn.Tanh())), []
    traced = fxhooks.symbolic_trace(model, example_args=data())
    model.inner.register_forward_pre_hook(lambda _, args: kept.append(args[1]))
    model.inner.step.register_forward_hook(lambda _, args, y: setattr(kept[-1], "hidden", y * 3))
    assert_same(traced, model, data())


@pytest.mark.parametrize("is_read_by_a_helper", [False, True])
def test_an_attribute_of_an_object(is_read_by_a_helper):
    def directly(self, x):
        out = self.make(x)
        return self.step(x) + out.hidden

    def in_a_helper(self, x):
        out = self.make(x)
        return self.step(x) + (lambda given: given.hidden)(out)

    forward = in_a_helper if is_read_by_a_helper else directly

    def make(self, x):
        return types.SimpleNamespace(hidden=x.sin())

    traced, model = hooked(forward, make, lambda kept, y: setattr(kept, "hidden", y * 3), False)
    assert_same(traced, model, data())


@pytest.mark.parametrize("cls", [dict, types.SimpleNamespace])
def test_a_flag_in_a_container_that_is_read_again_is_still_true(cls):
    def from_an_item(self, x):
        out = self.make(x)
        return self.step(x) + out["hidden"] * (2 if out["flag"] is True else 3)

    def from_an_attribute(self, x):
        out = self.make(x)
        return self.step(x) + out.hidden * (2 if out.flag is True else 3)

    forward = from_an_item if cls is dict else from_an_attribute
    traced, model = hooked(
        forward, lambda self, x: cls(hidden=x, flag=True), lambda *_: None, False
    )
    assert_same(traced, model, data())


def test_a_list_that_is_done_with_is_not_checked():
    def forward(self, x):
        for each in self.make(x):
            x = x + each
        for _ in range(3):
            x = self.step(x)
        return x

    model = module(forward, make=module(lambda self, x: [x.sin()]), step=nn.Tanh())
    assert not fxhooks.symbolic_trace(model).graph.find_nodes(op="call_function", target=len)


def test_a_list_that_a_helper_is_done_with_is_not_checked():
    def join(step, items):
        joined = torch.cat(items)
        return step(joined)

    def forward(self, x):
        items = self.make(x)
        return join(self.step, items)

    model = module(forward, make=module(lambda self, x: [x.sin()]), step=nn.Tanh())
    assert not fxhooks.symbolic_trace(model).graph.find_nodes(op="call_function", target=len)


@pytest.mark.parametrize("cls", [dict, types.SimpleNamespace])
def test_an_argument_of_the_root(cls):
    def table(state):
        return state if cls is dict else state.__dict__

    def forward(self, x, state):
        return self.step(x) + (lambda given: given["h"] if cls is dict else given.h)(state)

    model, x = module(forward, step=nn.Tanh()), data()
    traced = fxhooks.symbolic_trace(model, example_args=(x, cls(h=x)))
    state = cls(h=x)
    model.step.register_forward_hook(lambda _, args, y: table(state).update(h=y * 3))
    assert_equal(traced(x, state), x.tanh() + x.tanh() * 3)


HEAP = []


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
def test_no_graph_waits_for_a_value_once_the_root_has_changed_a_global():
    @torch.library.custom_op("fxhooks_test::no_meta_kernel", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def forward(self, x):
        heapq.heappush(HEAP, int(unknown(x).numel()))
        return x + len(HEAP)

    HEAP[:] = [20]
    traced, x = fxhooks.symbolic_trace(module(forward), example_args=data()), data()
    assert_equal(traced(x), x + 2)
    assert HEAP == [12, 20]
