"""The entry check notices what has changed. With one graph, the warning says what that is."""

import functools
import os
import types
import warnings

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module
from torch import fx, nn

import fxhooks

trace_once = functools.partial(fxhooks.symbolic_trace, max_graphs=1)


class Other(Block):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.blocks.append(Block()), "children of module 'blocks'"),
        (lambda m: m.blocks.__delitem__(0), "children of module 'blocks'"),
        (lambda m: m.blocks.__setitem__(0, Other()), "`forward` of module 'blocks.0'"),
        (lambda m: setattr(m.blocks[1], "scale", 3), "`scale` of module 'blocks.1' is 2"),
        (lambda m: setattr(m.blocks[1], "scale", 2.0), "`scale`"),
        (lambda m: setattr(m.blocks[1], "forward", torch.sin), "`forward` of module 'blocks.1'"),
        (lambda m: setattr(m, "forward", torch.cos), "`forward` of the root"),
    ],
)
def test_changed_model_falls_back_with_one_warning(change, cause):
    model = Net()
    traced = trace_once(model)
    traced(data())
    change(model)
    with pytest.warns(fxhooks.EagerFallbackWarning, match=cause) as caught:
        assert_same(traced, model, data())
        assert_same(traced, model, data())
    assert len(caught) == 1 and caught[0].filename.endswith("support.py")


def test_changes_that_the_graph_can_follow_need_no_fallback():
    model = Net()
    traced = trace_once(model)
    traced.head = nn.Identity()
    traced.blocks[0] = Block()
    traced.blocks[1].gain = nn.Parameter(torch.ones(4))
    assert isinstance(model.head, nn.Identity)
    assert_same(traced.eval(), model, data())


def _configured(self, x):
    if getattr(self, "extra", None) is not None:
        x = x + 1
    if self.bias is not None:
        x = x + self.bias
    if isinstance(self.norm, nn.Identity):
        x = x * 2
    return x * self.config.gains["a"][0] + self.tables[0] + self.helper()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "extra", nn.ReLU()),
        lambda m: setattr(m, "bias", None),
        lambda m: setattr(m, "norm", nn.ReLU()),
        lambda m: m.config.gains["a"].__setitem__(0, 7),
        lambda m: m.config.gains.update(a=[9]),
        lambda m: setattr(m.config, "gains", {"a": [5]}),
        lambda m: setattr(type(m), "helper", lambda self: 4),
    ],
)
def test_every_attribute_that_was_read_is_assumed(change):
    model = module(
        _configured,
        bias=nn.Parameter(torch.ones(4)),
        norm=nn.Identity(),
        config=types.SimpleNamespace(gains={"a": [2]}),
        tables=[torch.ones(4)],
    )
    type(model).helper = lambda self: 1
    traced = trace_once(model)
    model.tables[0] = torch.zeros(4)  # tensors are read at each call
    assert_same(traced, model, data())
    change(model)
    with pytest.warns(fxhooks.EagerFallbackWarning):
        assert_same(traced, model, data())


GAIN = 2


def test_global_variable_and_closure_are_assumed(monkeypatch):
    settings = {"shift": 1}
    model = module(lambda self, x: x * GAIN + settings["shift"])
    traced = trace_once(model)
    assert_same(traced, model, data())
    settings["shift"] = 4
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`settings`"):
        assert_same(traced, model, data())
    settings["shift"] = 1
    monkeypatch.setitem(globals(), "GAIN", 3)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`GAIN` is 2"):
        assert_same(traced, model, data())


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * 2 if self.training else x,
        lambda self, x: x * 2 if self.training is True else x,
        lambda self, x: x * 2 if self.training == 1 else x,
        lambda self, x: x * {True: 2, False: 1}[self.training],
    ],
)
def test_branch_on_the_mode(forward):
    model = nn.Sequential(module(forward))
    traced = trace_once(model)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`training` of module '0' is True"):
        assert_same(traced.eval(), model, data())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(traced.train(), model, data())


def test_other_flag_none_or_keyword_arguments():
    def forward(self, x, mask=None, *rest, mode="sum", **extra):
        x = x if mask is None else x * mask
        return getattr(x, mode)() + sum(rest) + sum(extra.values())

    model, x = module(forward), data()
    traced = trace_once(model)
    assert_same(traced, model, x)
    for args, kwargs, name in [
        ((x, x), {}, "mask"),
        ((x,), {"mode": "mean"}, "mode"),
        ((x, None, 1, 2), {}, r"\*rest"),
        ((x,), {"k": 3}, r"\*\*extra"),
    ]:
        with pytest.warns(fxhooks.EagerFallbackWarning, match=f"argument `{name}`"):
            assert_same(traced, model, *args, **kwargs)


class Record:
    def __init__(self):
        self.rows, self.options, self.open = [data(), data()], {"gain": "low"}, True


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r.rows.append(data()),
        lambda r: r.rows.__setitem__(1, None),
        lambda r: r.options.update(gain="high"),
        lambda r: r.options.update(other=None),
        lambda r: setattr(r, "open", 1),
        lambda r: setattr(r, "extra", None),
        lambda r: setattr(r, "__class__", type("Other", (Record,), {})),
    ],
)
def test_a_change_deep_in_a_large_argument_is_noticed(change):
    model = module(
        lambda self, records: sum(r.rows[0] for r in records if "low" in r.options.values())
    )
    traced = trace_once(model, example_args=([Record() for _ in range(3)],))
    records = [Record() for _ in range(3)]
    for _ in range(2):
        assert_equal(traced(records), model(records))
    change(records[2])
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`records`"):
        traced(records)


def test_branch_on_grad_mode_in_the_root():
    model = module(lambda self, x: x * 2 if torch.is_grad_enabled() else x)
    traced = trace_once(model)
    with torch.no_grad(), pytest.warns(fxhooks.EagerFallbackWarning, match="is_grad_enabled"):
        assert_same(traced, model, data())


def test_edited_or_rebuilt_graph_raises_instead():
    model = Net()
    edited = trace_once(model)
    rebuilt = fx.Transformer(edited).transform()
    interpreted = fx.Interpreter(trace_once(model)).run
    edited.graph.find_nodes(op="call_module", target="head")[0].target = "stem"
    edited.recompile()
    assert_same(rebuilt, model, data())
    model.blocks[0].scale = 9
    for run in (edited, rebuilt, interpreted):
        with pytest.raises(fxhooks.GuardError, match="`scale` of module 'blocks.0'"):
            run(data())


def test_compiled_module_notices_a_change():
    model = Net()
    compiled = torch.compile(trace_once(model), backend="eager")
    assert_same(compiled, model, data())
    model.blocks[0].scale = 9
    with pytest.warns(fxhooks.EagerFallbackWarning):
        assert_same(compiled, model, data())


def test_class_attribute_child_type_and_environment_are_assumed(monkeypatch):
    class Config:
        gain = 2

    def forward(self, x):
        x = x * Config.gain * self.config.gain * type(self).gain
        return x + (type(self.act) is nn.ReLU) + len(os.environ.get("FXHOOKS_TEST_FLAG", ""))

    model = module(forward, config=type("Settings", (), {"gain": 3})(), act=nn.ReLU())
    type(model).gain = 4
    for change in (
        lambda: setattr(Config, "gain", 5),
        lambda: setattr(type(model.config), "gain", 6),
        lambda: setattr(type(model), "gain", 7),
        lambda: setattr(model, "act", nn.Tanh()),
        lambda: monkeypatch.setenv("FXHOOKS_TEST_FLAG", "on"),
    ):
        traced = trace_once(model)
        assert_same(traced, model, data())
        change()
        with pytest.warns(fxhooks.EagerFallbackWarning):
            assert_same(traced, model, data())


@pytest.mark.parametrize("key", ["gain", "GAIN"], ids=["attribute", "global"])
@pytest.mark.parametrize(
    ("changer", "restorer"), [("0", "0"), ("0.0", "0.0"), ("0.0.fc", "0.0"), ("0.0.fc", "0")]
)
def test_a_change_that_a_later_hook_undoes_is_not_missed(changer, restorer, key):
    inner = module(lambda self, x: self.fc(x) * self.gain * GAIN, gain=2, fc=nn.Linear(4, 4))
    model = nn.Sequential(nn.Sequential(inner))
    traced, table = fxhooks.symbolic_trace(model), globals() if key == "GAIN" else vars(inner)
    hooked = model.get_submodule(restorer)
    hooked.register_forward_hook(lambda *_: table.update({key: 2}), always_call=True)
    assert_same(traced, model, data())
    model.get_submodule(changer).register_forward_pre_hook(lambda *_: table.update({key: 5}))
    with pytest.raises(fxhooks.GuardError, match=f"`{key}`.* a hook or a leaf changed that"):
        traced(data())
    assert table[key] == 2
