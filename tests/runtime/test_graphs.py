"""A call that no graph covers gets a new one, up to max_graphs."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, never_runs, seeded
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import dropout
from torch.nn.utils import prune

import fxhooks

clones = pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])


def count(traced):
    return len(fxhooks.explain(traced).graphs)


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x, mask=None, how="sum"):
        if self.training:
            x = x + 1
        if mask is not None:
            x = x * mask
        return getattr(self.block(x) - 5, how)(0)


CALLS = [{}, {"mask": torch.ones(4)}, {"how": "mean"}]


def test_each_mode_and_argument_is_traced_once():
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model)
    graph = traced.graph
    cases = [(mode, call) for mode in (True, False) for call in CALLS]
    for mode, call in cases:
        assert_same(traced.train(mode), model, x, **call)
    for mode, call in cases:
        want = model.train(mode)(x, **call)
        with never_runs(model, model.block):
            assert_equal(traced(x, **call), want)
    assert count(traced) == 6 and traced.graph is graph
    assert "`mask` is None" in fxhooks.explain(traced).graphs[1].reason


def test_past_max_graphs_the_model_runs_and_the_warning_says_what_varies():
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model, max_graphs=2)
    assert_same(traced, model, x, how="mean")
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`how`.*max_graphs=2"):
        assert_same(traced, model, x, how="amax")
    assert count(traced) == 2


def test_a_failed_trace_is_remembered(monkeypatch):
    model, x, attempts = Moody(), data(), []
    traced = fxhooks.symbolic_trace(model)

    def fail(*_):
        attempts.append(1)
        raise fxhooks.TraceError("It is too odd.")

    monkeypatch.setattr(type(traced.graph_set().recipe), "trace", fail)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="too odd") as caught:
        for rows in (3, 3, 3, 4, 5, 6, 7, 8):
            assert_same(traced, model, data(rows, 4), how="mean")
    assert len(caught) == 1 and len(attempts) == 3
    with never_runs(model):
        traced(x)


def test_a_number_under_a_schedule_becomes_a_live_read():
    model = Net()
    traced = fxhooks.symbolic_trace(model, example_args=data())
    for step in range(50):
        model.blocks[1].scale = step / 7
        assert_same(traced, model, data())
    assert count(traced) == 3


def test_an_edit_by_hand_belongs_to_one_graph():
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model)
    traced(x, how="mean")
    traced.graph.find_nodes(op="call_method", target="sum")[0].target = "amin"
    traced.recompile()
    for each in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_equal(each(x), model(x, how="amin"))
        with pytest.raises(fxhooks.GuardError, match="edit by hand"):
            each(x, how="mean")


def test_a_forward_that_was_taken_earlier_follows_edits_and_hooks():
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model)
    forward = traced.forward
    with fxhooks.register_node_hook(traced, "sub", lambda node, args, out: out * 0):
        assert not forward(x).any()
    traced.graph.find_nodes(op="call_method", target="sum")[0].target = "amin"
    traced.recompile()
    assert_equal(forward(x), model(x, how="amin"))


def test_an_extractor_warns_if_one_mode_is_edited():
    extractor = fxhooks.create_feature_extractor(Net(), ["stem"])
    extractor.eval_graph.find_nodes(op="call_module", target="stem")[0].args = (torch.ones(4),)
    with pytest.warns(UserWarning, match="Only the graph for eval mode"):
        extractor.recompile()


@clones
def test_a_copy_traces_further_graphs_and_keeps_its_node_hooks(clone):
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(traced, "sub", negate):
        result = clone(traced)
    assert_equal(result.eval()(x, how="mean"), -model.eval()(x, how="mean"))
    assert (count(result), count(traced)) == (2, 1)


def negate(node, args, output):
    return -output


def test_threads_that_need_one_graph_trace_it_once():
    model, x, gate = Moody(), data(), threading.Barrier(6)
    traced = fxhooks.symbolic_trace(model)

    def call(options):
        gate.wait()
        return traced(x, **options)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, CALLS * 2))
    assert_equal(results, [model(x, **options) for options in CALLS * 2])
    assert count(traced) == 3


def test_nothing_is_traced_inside_dynamo():
    model, x = Moody(), data()
    traced = fxhooks.symbolic_trace(model).eval()
    torch.compiler.reset()
    assert_same(torch.compile(traced, backend="eager", fullgraph=True), model, x)
    assert count(traced) == 1
    traced(x)
    with fxhooks.register_node_hook(traced, "sub", negate):
        torch.compiler.reset()
        assert_equal(torch.compile(traced, backend="eager", fullgraph=True)(x), -model(x))
    assert_same(torch.compile(traced, backend="eager", fullgraph=True), model, x)


@pytest.mark.parametrize(
    "record",
    [
        lambda gm, x: torch.export.export(gm, (x,)).module(),
        lambda gm, x: torch.jit.trace(gm, x, check_trace=False),
        lambda gm, x: make_fx(gm)(x),
    ],
)
def test_other_recorders_get_the_present_mode_and_see_no_trace(record):
    model = Moody()
    traced = fxhooks.symbolic_trace(model).eval()
    assert_same(record(traced, data()), model, data())
    assert count(traced) == 1


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x + 1 if self.training else x, lambda self, x: dropout(x, 0.5, self.training)],
)
def test_stock_fx_takes_the_present_mode_and_notices_another(forward):
    model = nn.Sequential(module(forward))
    traced = fxhooks.symbolic_trace(model).eval()
    traced(data())
    stock = fx.symbolic_trace(traced)
    assert_same(stock, model, data())
    with pytest.raises(fxhooks.GuardError, match="training"):
        stock.train()(data())


def test_a_traced_child_does_not_trace_inside_a_trace():
    inner = Moody()
    child = fxhooks.symbolic_trace(inner).eval()
    model = nn.Sequential(child, nn.Linear(4, 4))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert count(child) == 1
    assert_same(traced, nn.Sequential(inner, model[1]), data())


def test_a_dropped_module_frees_its_model():
    model = Moody()
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "sub", negate)
    traced.eval()(data())
    weight = weakref.ref(model.block.gain)
    del model, traced
    gc.collect()
    assert weight() is None


# A root that needs examples


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Block()

    def forward(self, x):
        for _ in range(x.shape[0]):
            x = self.cell(x)
        return x - 1


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_root_that_needs_examples_is_traced_at_its_first_call(clone):
    model, x = Unrolled(), data()
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "sub", negate)
    fxhooks.register_node_hook(traced, "cell", negate).remove()
    traced = clone(traced)
    for tool in (lambda gm: gm.graph, fxhooks.strip):
        with pytest.raises(fxhooks.TraceError, match="example"):
            tool(traced)
    assert_equal(traced(x), -model(x))
    assert len(traced.graph.find_nodes(op="call_module", target="cell.fc")) == 3


def test_a_module_that_waits_for_its_first_call_can_be_a_child():
    model = Unrolled()
    assert_same(fxhooks.symbolic_trace(nn.Sequential(fxhooks.symbolic_trace(model))), model, data())


def test_a_later_graph_reads_a_weight_that_is_then_pruned():
    model = Moody()
    traced = fxhooks.symbolic_trace(model).eval()
    traced(data())
    prune.l1_unstructured(model.block, "gain", 0.5)
    assert_same(traced, model, data())


# Carrying on after a guard


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.left, self.right = nn.BatchNorm1d(4), Block(), Block()

    def forward(self, x):
        kept = torch.rand(4)
        early = self.norm(x) * 2
        early += 1
        if early.shape[0] > 3:
            return self.left(early) + kept
        return self.right(early) * x


@pytest.mark.parametrize("rows", [(3, 5, 3, 6), (5, 3, 6, 2)])
def test_what_came_before_a_guard_happens_once(rows):
    model = nn.Sequential(Block(), Forked())
    twin, inputs = copy.deepcopy(model), [data(count, 4) for count in rows]
    traced = fxhooks.symbolic_trace(model, example_args=inputs[0])

    def story(net):
        log = []
        for path in ("0", "1", "1.norm", "1.left", "1.right"):
            each = net.get_submodule(path)
            each.register_forward_pre_hook(lambda *_, path=path: log.append(f"in {path}"))
            each.register_forward_hook(lambda *_, path=path: log.append(f"out {path}"))
            each.register_full_backward_hook(lambda *_, path=path: log.append(f"back {path}"))
        torch.manual_seed(0)
        outputs = [net(x.clone().requires_grad_()) for x in inputs]
        sum(each.sum() for each in outputs).backward()
        return log, outputs, [p.grad for p in net.parameters()], net.state_dict(), torch.rand(1)

    assert_equal(story(traced), story(twin))
    assert count(traced) == 2


def test_an_open_mode_stays_open_and_is_closed():
    def forward(self, x):
        with torch.no_grad():
            y = self.fc(x)
            if y.shape[0] > 3:
                y = self.fc(y)
        return y, self.fc(y)

    model = module(forward, fc=nn.Linear(4, 4))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    x = data(5, 4)
    assert_same(traced, model, x)
    assert [each.requires_grad for each in traced(x)] == [False, True] and torch.is_grad_enabled()
    model.fc.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero") as caught:
        traced(x)
    assert torch.is_grad_enabled() and caught.value.__context__ is None


def test_node_hooks_fire_once_on_either_side_of_a_guard():
    model, seen = Unrolled(), []
    traced = fxhooks.symbolic_trace(model, example_args=data(2, 4))
    for name in ("x", "sub"):
        fxhooks.register_node_hook(traced, name, lambda *_, name=name: seen.append(name))
    for rows in (2, 1, 4, 3, 1):
        assert_same(traced, model, data(rows, 4))
    assert seen == ["x", "sub"] * 5 and count(traced) == 4


def test_a_root_that_keeps_missing_goes_to_its_own_forward():
    model = Unrolled()
    traced = fxhooks.symbolic_trace(model, example_args=data(1, 4), max_graphs=3)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="max_graphs=3") as caught:
        for rows in range(1, 10):
            assert_same(traced, model, data(rows, 4))
    assert len(caught) == 1 and count(traced) == 3


def test_with_one_graph_a_guard_raises_and_open_calls_end():
    model, ended = nn.Sequential(Forked()), []
    traced = fxhooks.symbolic_trace(model, example_args=data(), max_graphs=1)
    model[0].register_forward_hook(lambda *_: ended.append(1), always_call=True)
    with pytest.raises(fxhooks.GuardError, match="only covers inputs for which"):
        traced(data(5, 4))
    assert ended == [1]


def test_a_bad_input_spoils_no_later_call():
    def forward(self, x):
        if x.dim() != 2:
            raise ValueError("two axes, please")
        return x + 1

    model = module(forward)
    traced = fxhooks.symbolic_trace(model, example_args=data())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            with pytest.raises((fxhooks.GuardError, ValueError), match="two axes"):
                traced(data(4))
    with never_runs(model):
        traced(data(7, 4))


@clones
def test_a_copy_carries_on_after_a_guard(clone):
    model = Forked()
    result = clone(fxhooks.symbolic_trace(model, example_args=data()))
    for rows in (3, 5, 2):
        assert_same(result, model, data(rows, 4))
    assert count(result) == 2


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its Dynamo cannot compare ranges")
def test_a_guard_under_compile_gives_eagers_result():
    model = Unrolled()
    torch.compiler.reset()
    compiled = torch.compile(fxhooks.symbolic_trace(model, example_args=data()), backend="eager")
    for rows in (3, 2, 3, 2):
        assert_same(compiled, model, data(rows, 4))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its Dynamo cannot follow locals()")
def test_a_compiler_follows_the_graphs_that_are_there():
    model, x = Unrolled(), data(2, 4)
    traced = fxhooks.symbolic_trace(model, example_args=data())
    fxhooks.register_node_hook(traced, "sub", negate)
    traced(x)
    torch.compiler.reset()
    assert_equal(torch.compile(traced, backend="eager", fullgraph=True)(x), -model(x))
    assert_equal(torch.export.export(traced, (x,)).module()(x), -model(x))


def test_a_model_that_calls_itself():
    model = module(lambda self, x, depth=2: self(x + 1, depth - 1) if depth else x)
    traced = fxhooks.symbolic_trace(model, example_args=data())
    for depth in (2, 3, 0):
        assert_same(traced, model, data(), depth)


class Flagged(nn.Module):
    def forward(self, x, double=False):
        return (x * 2 if double else x + 1), None


def test_a_hook_that_changes_a_constant_is_followed():
    def forward(self, x):
        y, extra = self.inner(x.sin(), double=False)
        return y if extra is None else y + extra

    model, x = module(forward, inner=Flagged()), data()
    traced = fxhooks.symbolic_trace(model, example_args=x)
    inner = model.inner
    for double in (True, 0, True):
        change = {"double": double}
        with inner.register_forward_pre_hook(lambda m, a, k, c=change: (a, c), with_kwargs=True):
            assert_same(traced, model, x)
    for extra in (x, 3, 4, x * 2):
        with inner.register_forward_hook(lambda m, args, out, extra=extra: (out[0], extra)):
            assert_same(traced, model, x)
    assert_equal(seeded(traced, x), x.sin() + 1)


def test_a_call_goes_from_graphs_to_continuations_to_the_model():
    """The example at the top of ``serving.py``."""
    model = module(lambda self, x: sum(list(x)) + 1 if self.training else sum(list(x)))
    traced = fxhooks.symbolic_trace(model.eval(), example_args=data(2, 4), max_graphs=3)
    calls = [(False, 2, 1), (True, 2, 2), (False, 3, 3), (False, 3, 3), (False, 4, 3)]
    for mode, rows, graphs in calls:
        assert_same(traced.train(mode), model, data(rows, 4))
        assert count(traced) == graphs
    with pytest.warns(fxhooks.EagerFallbackWarning, match="max_graphs=3"):
        assert_same(traced, model, data(2, 4))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_graph_that_shares_variables_carries_on(is_compiled):
    def forward(self, x):
        kept = x.cos()
        y, extra = self.pair(self.body(x).sin())
        y = y if extra is None else y + extra
        return y * kept if y.shape[0] > 3 else y - kept

    body = nn.Sequential(*[nn.Sequential(nn.Tanh()) for _ in range(45)])
    model = module(forward, body=body, pair=Flagged())
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert len(traced.graph.nodes) > 200
    traced = fxhooks.compile(traced, backend="eager") if is_compiled else traced
    for _ in range(2):
        for rows in (3, 5):
            assert_same(traced, model, data(rows, 4))
        model.pair.register_forward_hook(lambda m, args, out: (out[0], args[0]))
