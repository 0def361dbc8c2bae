"""The validator passes what equals eager, and names the module of what does not."""

import collections
import copy
import dataclasses
import operator
import random

import pytest
import torch
from torch import fx, nn

import fxhooks
from fxhooks.compat.nn_internals import has_hooks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.norm(self.fc(x)) + x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(4, 4)
        self.right = nn.Linear(4, 4)
        self.head = nn.Softmax(-1)

    def forward(self, x):
        return self.head(self.left(x) + self.right(x))


class Calls(nn.Module):
    """A module whose forward is any function of (self, *args)."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.body(self, x, *args, **kwargs)


def blocks():
    return nn.Sequential(Block(), nn.Dropout(), Block())


def found(report):
    return [(mismatch.path, mismatch.kind) for mismatch in report.mismatches]


def node_of(gm, target):
    return next(node for node in gm.graph.nodes if node.target == target)


def insert_after(gm, target, function, *extra):
    node = node_of(gm, target)
    with gm.graph.inserting_after(node):
        new = gm.graph.call_function(function, (node, *extra))
    node.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    gm.recompile()


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(3, 4)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("make", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
def test_a_model_in_train_mode_equals_itself(x, make, backward):
    model = blocks()
    report = fxhooks.validate(model, make(model), x, backward=backward)
    assert report.ok and report
    assert (report.calls, report.traced_calls, report.notes) == (10, 10, [])


@pytest.mark.parametrize("make", [lambda gm: gm, copy.deepcopy], ids=["shared", "copy"])
def test_stock_fx_loses_the_hooks_of_containers_and_nothing_else(x, make):
    model = blocks()
    report = fxhooks.validate(model, make(fx.symbolic_trace(model)), (x,), backward=True)
    assert not report
    assert found(report) == [("0", "lost hook"), ("2", "lost hook")]
    assert str(report).splitlines() == [
        "2 mismatches: hooks saw 8 of 10 module calls.",
        "",
        "Module  Mismatch   Detail",
        "------  ---------  ----------------------------------------",
        "0       lost hook  hooks fire in eager, but not when traced",
        "2       lost hook  hooks fire in eager, but not when traced",
    ]


def test_assert_parity_raises_the_report(x):
    model = blocks()
    assert fxhooks.assert_parity(model, copy.deepcopy(model), x).ok
    with pytest.raises(fxhooks.ParityError, match=r"0 +lost hook") as caught:
        fxhooks.assert_parity(model, fx.symbolic_trace(model), x)
    assert len(caught.value.report.mismatches) == 2


def test_swapped_calls_are_named(x):
    model = Branches()
    gm = fx.symbolic_trace(model)
    node_of(gm, "left").prepend(node_of(gm, "right"))
    gm.recompile()
    report = fxhooks.validate(model, gm, x)
    assert found(report) == [("left", "order")]
    assert "'right'" in report.mismatches[0].detail


def test_a_perturbed_weight_is_named_before_its_consequences(x):
    model = blocks()
    other = copy.deepcopy(model)
    other[2].fc.weight.data[0, 0] += 0.01
    assert found(fxhooks.validate(model, other, x))[:2] == [("2.fc", "output"), ("2.norm", "input")]


def test_a_perturbed_value_is_named_where_it_arrives_and_tolerances_apply(x):
    model = Branches()
    gm = fx.symbolic_trace(model)
    insert_after(gm, "left", operator.add, 1e-3)
    assert found(fxhooks.validate(model, gm, x))[0] == ("head", "input")
    assert fxhooks.validate(model, gm, x, atol=1e-2).ok
    assert not fxhooks.validate(model, gm, x, rtol=1e-9).ok


def test_the_one_lost_call_of_a_module_called_twice_is_named(x):
    model = Calls(lambda m, x: m.act(m.fc(m.act(x))), act=nn.Tanh(), fc=nn.Linear(4, 4))
    other = Calls(lambda m, x: m.act(m.fc(x.tanh())), act=model.act, fc=model.fc)
    assert found(fxhooks.validate(model, other, x)) == [("act", "lost hook")]
    assert found(fxhooks.validate(other, model, x)) == [("act", "extra hook")]


def test_a_module_under_two_names_is_counted_once_a_call(x):
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.Tanh(), shared)
    for traced in (fx.symbolic_trace(model), copy.deepcopy(model)):
        report = fxhooks.validate(model, traced, x, backward=True)
        assert report.ok and report.calls == 4


def halve_gradient(value):
    return value * 0.5 + value.detach() * 0.5


def test_a_wrong_gradient_shows_only_with_backward_even_behind_a_softmax(x):
    model = Branches()
    gm = fx.symbolic_trace(model)
    insert_after(gm, "right", halve_gradient)
    assert fxhooks.validate(model, gm, x).ok
    with torch.no_grad():
        report = fxhooks.validate(model, gm, x, backward=True)
    assert found(report)[0] == ("right", "gradient")
    assert {path for path, _ in found(report)} == {"right", ""}


def test_the_gradient_of_an_input_is_compared(x):
    model, other = Calls(lambda _, x: x * 1), Calls(lambda _, x: halve_gradient(x))
    (mismatch,) = fxhooks.validate(model, other, x, backward=True).mismatches
    assert mismatch.detail.startswith("the gradient of args[0] differs")


def test_a_value_is_compared_as_it_was_before_an_in_place_change(x):
    parts = {"fc": nn.Identity(), "relu": nn.ReLU(inplace=True)}
    model = Calls(lambda m, x: m.relu(m.fc(x * 1)), **parts)
    other = Calls(lambda m, x: m.relu(m.fc(x.relu())), **parts)
    assert found(fxhooks.validate(model, other, x))[0] == ("fc", "input")


def test_a_lost_change_of_an_input_is_a_mismatch(x):
    model, other = Calls(lambda _, x: x.add_(1)), Calls(lambda _, x: x + 1)
    (mismatch,) = fxhooks.validate(model, other, x).mismatches
    assert mismatch.detail.startswith("after the call, args[0] differs")


def test_nans_are_equal_only_to_nans(x):
    model = Calls(lambda _, x: x.log())
    assert model(x).isnan().any()
    assert fxhooks.validate(model, copy.deepcopy(model), x, backward=True).ok
    report = fxhooks.validate(model, Calls(lambda _, x: x.log().nan_to_num()), x)
    assert "NaN on one side" in report.mismatches[0].detail


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: torch.Tensor


class Cache:
    def __init__(self, *items):
        self.layers = list(items)
        self.owner = self


@pytest.mark.parametrize(
    ("eager", "traced", "detail"),
    [
        (lambda x: Pair(x, x), lambda x: (x, x), "output is a Pair in eager, a tuple when traced"),
        (Result, lambda x: {"value": x}, "output is a Result in eager, a dict when traced"),
        (Result, lambda x: Result(-x), "output.value differs in 12 of 12 values"),
        (Cache, lambda x: Cache(-x), "output.layers[0] differs"),
        (lambda x: {"a": x, "b": x}, lambda x: {"a": x}, "output['b'] is a tensor [3, 4] in eager"),
        (lambda x: {"a": x, "b": x}, lambda x: {"b": x, "a": x}, "output has the keys ['a', 'b']"),
        (lambda x: (x, None), lambda x: (x, x), "output[1] is None in eager"),
        (lambda x: (x, 3), lambda x: (x, 4), "output[1] is 3 in eager, 4 when traced"),
        (lambda x: x.dtype, lambda x: torch.half, "output is torch.float32 in eager"),
        (lambda x: x, lambda x: x[None], "output has shape [3, 4] in eager, [1, 3, 4] when traced"),
        (lambda x: x, lambda x: x.double(), "output has dtype torch.float32 in eager"),
        (lambda x: x.long() + 2**60, lambda x: x.long() + 2**60 + 1, "output differs in 12 of"),
        (lambda x: x > 0, lambda x: x < 0, "output differs in 12 of"),
        (lambda x: x.to_sparse(), lambda x: (-x).to_sparse(), "output differs in 12 of"),
        (lambda x: x * 1, lambda x: (x * 1).requires_grad_(), "output has requires_grad False"),
    ],
)
def test_outputs_are_compared_by_type_structure_and_value(x, eager, traced, detail):
    model = Calls(lambda _, x: eager(x))
    assert fxhooks.validate(model, copy.deepcopy(model), x).ok
    (mismatch,) = fxhooks.validate(model, Calls(lambda _, x: traced(x)), x).mismatches
    assert (mismatch.path, mismatch.kind) == ("", "output")
    assert mismatch.detail.startswith(detail)


def test_a_mask_that_eager_leaves_implicit_is_a_note_unless_it_matters(x):
    inner = Calls(lambda _, x, mask=None: x if mask is None else x * mask)

    def passing(mask):
        return Calls(lambda m, x: m.inner(x, mask=mask), inner=inner)

    report = fxhooks.validate(passing(None), passing(torch.ones(4)), x)
    assert report.ok
    assert [note.path for note in report.notes] == ["inner"]
    assert "mask is None in eager, a tensor [4] when traced" in str(report)
    wrong = fxhooks.validate(passing(None), passing(torch.zeros(4)), x)
    assert found(wrong)[0] == ("inner", "output")
    dropped = fxhooks.validate(passing(torch.ones(4)), passing(None), x)
    assert found(dropped) == [("inner", "input")]


def test_a_side_that_raises_is_a_mismatch_at_the_module_that_raised(x):
    model = blocks()
    other = copy.deepcopy(model)
    other[2].fc = nn.Linear(5, 4)
    (mismatch,) = fxhooks.validate(model, other, x, backward=True).mismatches
    assert (mismatch.path, mismatch.kind) == ("2.fc", "error")
    assert mismatch.detail.startswith("the traced module raises RuntimeError: mat1")
    assert found(fxhooks.validate(other, model, x)) == [("2.fc", "error")]


def test_inputs_on_which_both_sides_raise_prove_nothing():
    model = blocks()
    assert found(fxhooks.validate(model, model, torch.ones(3, 5))) == [("0.fc", "error")] * 2


def test_the_users_hooks_run_twice_on_each_side(x):
    model, calls = Branches(), []
    model.left.register_forward_pre_hook(lambda *_: calls.append("pre"), with_kwargs=True)
    model.left.register_forward_hook(lambda _, args, out: calls.append("forward") or out * 2)
    model.left.register_full_backward_hook(lambda *_: calls.append("backward"))
    once = model.head.register_forward_hook(lambda *_: calls.append("once") or once.remove())
    assert fxhooks.validate(model, fx.symbolic_trace(model), x, backward=True).ok
    assert calls == ["pre", "forward", "once", "backward"] * 4
    model(x), model(x)
    assert calls.count("once") == 5


@pytest.mark.parametrize(
    ("register", "kind"),
    [
        (nn.Module.register_forward_hook, "forward hook"),
        (nn.Module.register_forward_pre_hook, "forward pre-hook"),
        (nn.Module.register_full_backward_hook, "backward hook"),
        (nn.Module.register_full_backward_pre_hook, "backward pre-hook"),
    ],
)
def test_a_users_hook_that_stock_fx_drops_is_named(x, register, kind):
    def watch(*_):
        pass

    model = Branches()
    register(model, watch)
    (mismatch,) = fxhooks.validate(model, fx.symbolic_trace(model), x, backward=True).mismatches
    assert (mismatch.path, mismatch.kind) == ("", "lost hook")
    assert mismatch.detail.startswith(f"{kind} 'watch' fires in eager")
    assert fxhooks.validate(model, copy.deepcopy(model), x, backward=True).ok


def test_a_hook_on_a_module_that_is_empty_is_compared(x):
    model, other = (nn.Sequential(nn.Sequential()) for _ in range(2))
    model[0].register_forward_hook(lambda *_: None)
    assert found(fxhooks.validate(model, other, x)) == [("0", "lost hook")]


def test_global_hooks_are_compared(x):
    model = blocks()
    gm = fx.symbolic_trace(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        report = fxhooks.validate(model, gm, x)
    lost = [each.path for each in report.mismatches if "global forward hook" in each.detail]
    assert lost == ["0", "2"]


def count_calls(module, x):
    module.calls += 1
    return x


@pytest.mark.parametrize(
    ("effect", "detail"),
    [
        (count_calls, "calls changes in eager, but not when traced"),
        (lambda m, x: m.total.add_(1), "total changes in eager, but not when traced"),
        (lambda m, x: torch.rand(1), "the runs draw differently on PyTorch's random generator"),
        (lambda m, x: random.random(), "the runs draw differently on Python's random generator"),
    ],
)
def test_a_lost_side_effect_is_a_mismatch(x, effect, detail):
    model = Calls(lambda m, x: (effect(m, x), x)[1], calls=0, total=nn.Buffer(torch.zeros(1)))
    assert fxhooks.validate(model, copy.deepcopy(model), x).ok
    other = copy.deepcopy(model)
    other.body = lambda _, x: x
    assert [each.detail for each in fxhooks.validate(model, other, x).mismatches] == [detail]


def raises(module, x):
    raise RuntimeError("on the fast path")


@pytest.mark.parametrize(
    ("fast_path", "kind", "detail"),
    [
        (lambda m, x: x.neg(), "output", "output differs in 12 of 12"),
        (lambda m, x: (x * 1, x.zero_())[0], "input", "after the call, args[0] differs"),
        (lambda m, x: halve_gradient(x), "gradient", "the gradient of args[0] differs"),
        (lambda m, x: count_calls(m, x * 1), "state", "calls changes when traced"),
        (raises, "error", "the traced module raises RuntimeError: on the fast path"),
    ],
)
def test_a_path_that_is_only_taken_without_hooks_is_judged(x, fast_path, kind, detail):
    def shy(m, x):
        return m.layer(x * 1) if has_hooks(m.layer) else fast_path(m, x)

    model = Calls(lambda m, x: m.layer(x * 1), layer=nn.Identity(), calls=0)
    other = Calls(shy, layer=nn.Identity(), calls=0)
    first = fxhooks.validate(model, other, x, backward=True).mismatches[0]
    assert first.kind == kind and first.detail.startswith(f"without validate's hooks, {detail}")


@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x[:1].expand(3, 4), torch.t])
def test_an_input_keeps_its_strides(x, view):
    model = Calls(lambda _, x: x.stride())
    assert fxhooks.validate(model, Calls(lambda *_: view(x).stride()), view(x)).ok


def test_a_part_that_is_shared_many_times_is_read_once_and_a_deep_nest_is_refused(x):
    model, shared, deep = Calls(lambda _, x, nest: x), [x], [x]
    for _ in range(40):
        shared, deep = [shared, shared], [[deep]]
    assert fxhooks.validate(model, model, (x, shared)).ok
    with pytest.raises(ValueError, match="nested more than 64 containers deep"):
        fxhooks.validate(model, model, (x, deep))


def test_bad_arguments_say_what_to_do(x):
    model = Branches()
    with pytest.raises(TypeError, match="must be a tuple"):
        fxhooks.validate(model, model, [x])
    with pytest.raises(TypeError, match=r"traced must be an nn\.Module, not a Graph"):
        fxhooks.validate(model, fx.Graph(), x)
    with pytest.raises(ValueError, match="atol must be None or at least 0"):
        fxhooks.validate(model, model, x, atol=-1)
    with pytest.raises(TypeError, match="rtol must be None or a number, not a str"):
        fxhooks.validate(model, model, x, rtol="1e-3")
    with pytest.raises(TypeError, match="kwargs must be a dict of keywords, not a Tensor"):
        fxhooks.validate(model, model, x, x)
    lazy = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(fxhooks.FxHooksError, match=r"lazy module '0'.*Call the model once"):
        fxhooks.validate(lazy, lazy, x)
    assert lazy[0].has_uninitialized_params()


@pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning")
def test_the_blocks_that_strip_dissolves_are_lost_hooks_and_not_notes(x):
    model = blocks().eval()
    report = fxhooks.validate(model, fxhooks.strip(fxhooks.symbolic_trace(model)), x)
    assert found(report) == [("0", "lost hook"), ("2", "lost hook")] and not report.notes
