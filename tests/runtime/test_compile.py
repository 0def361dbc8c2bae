"""``fxhooks.compile`` does what the eager model does, with every kind of hook."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, module
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxhooks

X = torch.randn(3, 4)


class Backend:
    """Counts the graphs that it is given, and the linear layers that run in them."""

    def __init__(self):
        self.graphs = self.layers = 0

    def __call__(self, gm, inputs):
        self.graphs += 1
        layers = sum("linear" in str(node.target) for node in gm.graph.nodes)

        def run(*args):
            self.layers += layers
            return gm(*args)

        return run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return self.act(self.fc(x)) + x


def blocks(count=3):
    return nn.Sequential(*[Block() for _ in range(count)])


def compiled(model, **options):
    """The compiled model, an eager twin, and the backend."""
    backend, twin = Backend(), copy.deepcopy(model)
    return fxhooks.compile(model, backend=backend, **options), twin, backend


def through_numpy(module, args, output):
    return output * float(output.detach().numpy().std())


@pytest.mark.parametrize(("path", "layers"), [("1", 3), ("1.fc", 2), ("2.act", 3), ("", 3)])
def test_a_late_hook_fires_and_the_rest_stays_compiled(path, layers):
    fast, twin, backend = compiled(blocks())
    assert_equal(fast(X), twin(X))
    assert backend.graphs == 1
    for net in (fast, twin):
        net.get_submodule(path).register_forward_hook(through_numpy)
    backend.layers = 0
    assert_equal(fast(X), twin(X))
    assert backend.layers == layers


def test_a_new_cut_compiles_only_the_segment_that_it_divides():
    fast, _, backend = compiled(blocks(4), where="1")
    fast(X)
    assert backend.graphs == 3
    fast[3].register_forward_hook(through_numpy)
    fast(X)
    assert backend.graphs == 5


@pytest.mark.parametrize("where", ["1", "*", Block, ["1.add", "1"]], ids=str)
def test_hooks_at_a_cut_compile_nothing(where):
    fast, twin, backend = compiled(blocks(), where=where)
    fast(X)
    count = backend.graphs
    for gain in range(10):
        for kind in ("forward", "forward_pre"):
            hook = through_numpy if kind == "forward" else lambda m, args, k=gain: args[0] * k
            handles = [getattr(net[1], f"register_{kind}_hook")(hook) for net in (fast, twin)]
            assert_equal(fast(X), twin(X))
            for handle in handles:
                handle.remove()
    with fxhooks.register_node_hook(fast, "1", lambda node, args, out: out * 0):
        assert_equal(fast(X), twin[2](X * 0))
    assert_equal(fast(X), twin(X))
    assert backend.graphs == count


def test_a_node_hook_compiles_once_and_not_at_all_if_its_name_was_given():
    for where, is_compiled_again in (((), True), ("*.add", False)):
        fast, twin, backend = compiled(blocks(), where=where)
        counts = []
        for gain in (None, 2, 3):
            with torch.no_grad():
                if gain is None:
                    fast(X)
                else:
                    with fxhooks.register_node_hook(fast, "1.add", lambda n, a, y, k=gain: y * k):
                        assert_equal(fast(X), twin[2](twin[:2](X) * gain))
            counts.append(backend.graphs)
        assert (counts[1] > counts[0]) == is_compiled_again and counts[2] == counts[1]


def test_gradients_and_backward_hooks():
    def step(net):
        seen = []
        net[0].register_full_backward_hook(lambda m, grad_in, grad_out: seen.append(grad_out))
        net[1].fc.register_forward_hook(lambda m, args, out: seen.append(out))
        (net(X.clone().requires_grad_()).sum() + seen[0].square().sum()).backward()
        return seen, [each.grad for each in net.parameters()]

    model = blocks()
    twin = copy.deepcopy(model)
    assert_equal(step(fxhooks.compile(model, backend="aot_eager")), step(twin))


def test_a_hook_that_another_registers_fires_in_the_same_call():
    fast, twin, _ = compiled(blocks(), where="0")
    fast(X)
    for net in (fast, twin):
        net[0].register_forward_hook(
            lambda *_, net=net: net[2].fc.register_forward_hook(through_numpy) and None
        )
    assert_equal(fast(X), twin(X))
    assert_equal(fast(X), twin(X))


def test_global_hooks_fire_and_leave_no_cuts():
    fast, twin, backend = compiled(blocks())
    fast(X)
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: out + 1):
        assert_equal(fast(X), twin(X))
    assert_equal(fast(X), twin(X))
    assert (backend.graphs, backend.layers) == (1, 6)


def test_a_replaced_layer_brings_its_hooks():
    fast, twin, _ = compiled(blocks())
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(through_numpy)
    fast(X)
    fast[1].fc = twin[1].fc = layer
    assert_equal(fast(X), twin(X))


@pytest.mark.parametrize("place", ["in a block", "in a layer"])
def test_a_child_that_was_hooked_earlier_brings_its_hooks(place):
    class Optional(nn.Linear):
        def forward(self, x):
            return getattr(self, "extra", torch.sin)(super().forward(x))

    model = nn.Sequential(Block(), Optional(4, 4))
    fast = fxhooks.compile(fxhooks.symbolic_trace(model, leaf_modules="1"), backend="eager")
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(through_numpy)
    for _ in range(2):
        fast(X)
    if place == "in a block":
        model[0].fc = layer
    else:
        model[1].extra = layer
    assert_equal(fast(X), model(X))


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x: self.leaf(x),
        lambda self, x: checkpoint(self.leaf, x, use_reentrant=False),
        lambda self, x: checkpoint(lambda y: self.leaf[0](y) * 2, x, use_reentrant=False),
    ],
    ids=["leaf", "checkpoint", "closure"],
)
def test_a_late_hook_in_code_that_is_kept_whole(call):
    model = module(lambda self, x: self.last(call(self, x)), leaf=blocks(1), last=Block())
    traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules="leaf")
    backend = Backend()
    fast = fxhooks.compile(traced, backend=backend)
    assert_equal(fast(X), model(X))
    model.leaf[0].act.register_forward_hook(through_numpy)
    backend.layers = 0
    assert_equal(fast(X), model(X))
    assert backend.layers == 1
    assert_equal(traced(X), model(X))
    assert backend.layers == 1  # the traced module that was given is not compiled


def test_a_node_hook_inside_a_leaf_leaves_the_rest_compiled():
    model, backend = blocks(), Backend()
    fast = fxhooks.compile(fxhooks.symbolic_trace(model, leaf_modules="1"), backend=backend)
    fast(X)
    backend.layers = 0
    with fxhooks.register_node_hook(fast, "1.add", lambda node, args, out: out * 2):
        assert_equal(fast(X), model[2](model[:2](X) * 2))
    assert backend.layers == 2


@pytest.mark.parametrize("leaves", [(), "1"], ids=["traced through", "leaf"])
def test_a_late_node_hook_on_the_model_itself_fires(leaves):
    model = blocks()
    fast = fxhooks.compile(fxhooks.symbolic_trace(model, leaf_modules=leaves), backend="eager")
    fast(X)
    expected = model[2](model[:2](X) * 2)
    with fxhooks.register_node_hook(model, "1.add", lambda node, args, out: out * 2):
        assert_equal(fast(X), expected)
    assert_equal(fast(X), model(X))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("is_training", [False, True])
def test_cuda_graphs_keep_the_results_of_earlier_segments(is_training):
    def step(net, x):
        seen = []
        with net[1].register_forward_hook(lambda m, args, out: seen.append(out)):
            loss = (net(x) + seen[0]).sum()
        return loss.clone(), torch.autograd.grad(loss, net[0].fc.weight) if is_training else ()

    model = blocks().cuda()
    fast = fxhooks.compile(model, mode="reduce-overhead")
    with torch.set_grad_enabled(is_training):
        for x in torch.randn(5, 3, 4, device="cuda"):
            assert_equal(step(fast, x), step(model, x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Block(), Block()

    def forward(self, x):
        kept = x * 2
        with torch.no_grad():
            y = self.first(x)
            y = y + kept if x.shape[0] > 2 else y - kept
        return self.last(y)


@pytest.mark.parametrize("where", [(), "first"], ids=["one segment", "cut in the region"])
def test_a_guard_that_misses_in_a_segment_carries_on_compiled(where):
    fast, twin, backend = compiled(Branching(), where=where)
    for rows in (3, 2, 5, 2, 4):
        x, backend.layers = torch.randn(rows, 4), 0
        assert_equal(fast(x), twin(x))
        assert backend.layers == 2 and torch.is_grad_enabled()
    fast(x).sum().backward()
    assert fast.first.fc.weight.grad is None and fast.last.fc.weight.grad is not None


def test_sizes_stay_symbolic():
    model = module(lambda self, x: self.block(x.reshape(x.shape[0] * 2, 4)), block=Block())
    fast, twin, backend = compiled(model, where="block.act")
    counts = []
    for rows in range(2, 14):
        x = torch.randn(rows, 8)
        assert_equal(fast(x), twin(x))
        counts.append(backend.graphs)
    assert counts[1] == counts[-1]


def test_a_hook_that_changes_the_structure_carries_on():
    pair = module(lambda self, x: (x + 1, None))
    model = module(lambda self, x: sum(y for y in self.pair(x.sin()) if y is not None), pair=pair)
    fast = fxhooks.compile(model, backend="eager")
    fast(X)
    pair.register_forward_hook(lambda m, args, out: (out[0], out[0] * 2))
    assert_equal(fast(X), model(X))


def test_autocast_spans_a_cut():
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.blocks(x), self.blocks[0].fc(x)

    fast, twin, _ = compiled(module(forward, blocks=blocks(2)), where="blocks.0")
    assert_equal(fast(X), twin(X))


@pytest.mark.parametrize("source", ["hook", "segment"])
def test_an_error_leaves_nothing_open(source):
    def forward(self, x, index):
        with torch.no_grad():
            return self.inner(x)[index]

    outer, log = module(forward, inner=Block()), []
    model = module(lambda self, x, index: self.outer(x, index), outer=outer)
    model.outer.register_forward_hook(lambda m, args, out: log.append(out), always_call=True)
    fast = fxhooks.compile(model, backend="eager")
    fast(X, torch.tensor([0]))
    if source == "hook":
        model.outer.inner.register_forward_hook(lambda *_: [][0])
    with pytest.raises(IndexError, match="out of"):
        fast(X, torch.tensor([7]))
    assert torch.is_grad_enabled() and log[1:] == [None]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block = nn.Embedding(5, 4), Block()

    def look_up(self, ids):
        try:
            return self.block(self.table(ids))
        except IndexError as error:
            raise ValueError("An id is too large.") from error

    def forward(self, ids, rows):
        return self.look_up(ids)[rows]


@pytest.mark.parametrize("where", [(), "block"], ids=["no cut", "a cut in the try"])
def test_the_models_handler_gets_the_errors_of_its_own_try_alone(where):
    fast, twin, backend = compiled(Lookup(), where=where)
    good, bad = torch.tensor([0]), torch.tensor([9])
    assert_equal(fast(good, good), twin(good, good))
    assert backend.layers == 1
    for net in (twin, fast):
        with pytest.raises(ValueError, match="too large"):
            net(bad, good)
        with pytest.raises(IndexError, match="out of bounds"):
            net(good, bad)


def test_it_is_a_traced_module_and_saves_as_one():
    model = blocks()
    fast, twin, backend = compiled(model)
    assert isinstance(fast, nn.Sequential) and fast[0].fc.weight is model[0].fc.weight
    assert_equal(pickle.loads(pickle.dumps(fast))(X), twin(X))
    assert backend.graphs == 0
    assert_equal(torch.compile(fast, backend="eager", fullgraph=True)(X), twin(X))
    assert_equal(fxhooks.capture(fast, "1")(X)[1]["1"]["output"], twin[:2](X))


def test_an_extractor():
    model, backend = blocks(), Backend()
    fast = fxhooks.compile(fxhooks.create_feature_extractor(model, ["0", "1.fc"]), backend=backend)
    assert_equal(fast(X), {"0": model[0](X), "1.fc": model[1].fc(model[0](X))})
    assert backend.layers == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="speed"):
        fxhooks.compile(blocks(), speed=2)
    with pytest.raises(Exception, match="Invalid backend"):
        fxhooks.compile(blocks(), backend="nothing")
    with pytest.raises(TypeError, match="cannot select modules"):
        fxhooks.compile(blocks(), where=3)
    with pytest.raises(ValueError, match="'1.ad'"):
        fxhooks.compile(blocks(), where="1.ad", backend="eager")(X)


# Plain torch.compile of a traced module


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        yield


LATE_HOOKS = {
    "block": lambda net: net[1].register_forward_hook(lambda m, a, out: out * 2),
    "leaf": lambda net: net[1].fc.register_forward_pre_hook(lambda m, a: a[0] * 2),
    "in a leaf": lambda net: net[2].act.register_forward_hook(lambda m, a, out: out * 2),
    "root": lambda net: net.register_forward_hook(lambda m, a, out: out * 2),
    "global": lambda net: nn.modules.module.register_module_forward_hook(
        lambda m, a, out: out * 2 if isinstance(m, nn.Tanh) else None
    ),
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.`")
@pytest.mark.parametrize("kind", LATE_HOOKS)
def test_torch_compile_sees_a_late_hook(kind, fresh_dynamo):
    model = blocks()
    traced = fxhooks.symbolic_trace(model, leaf_modules="2")
    fast, before = torch.compile(traced, backend="eager", fullgraph=True), model(X)
    assert_equal(fast(X), before)
    with LATE_HOOKS[kind](model):
        assert_equal(fast(X), model(X))
        with LATE_HOOKS[kind](model):
            assert_equal(fast(X), model(X))
    assert_equal(fast(X), before)


def test_torch_compile_sees_a_late_node_hook_and_a_backward_hook(fresh_dynamo):
    model, seen = blocks(), []
    traced = fxhooks.symbolic_trace(model)
    fast = torch.compile(traced, backend="eager")
    fast(X)
    with fxhooks.register_node_hook(traced, "1.add", lambda node, args, out: out * 2):
        assert_equal(fast(X), model[2](model[:2](X) * 2))
    model[2].register_full_backward_hook(lambda m, grad_in, grad_out: seen.append(grad_out[0]))
    fast(X).sum().backward()
    assert_equal(seen, [torch.ones(3, 4)])


def test_torch_compile_sees_a_late_hook_after_a_graph_break(fresh_dynamo):
    model = blocks()
    model[0].register_forward_hook(torch.compiler.disable(through_numpy))
    fast = torch.compile(fxhooks.symbolic_trace(model, leaf_modules="2"), backend="eager")
    for add in LATE_HOOKS["block"], LATE_HOOKS["in a leaf"]:
        assert_equal(fast(X), model(X))
        add(model)
    assert_equal(fast(X), model(X))


def test_torch_compile_gets_a_general_graph_after_a_pass_has_taken_the_first(fresh_dynamo):
    def forward(self, x):
        is_positive = not torch.compiler.is_compiling() and (x > 0).all()
        return self.block(x if is_positive else x.abs())

    model = module(forward, block=Block())
    traced = fxhooks.symbolic_trace(model, example_args=X)
    torch.fx.GraphModule(traced, traced.graph)  # this makes itself the graph's owner
    fxhooks.register_node_hook(traced, "block", lambda node, args, out: -out)
    assert_equal(torch.compile(traced, backend="eager", fullgraph=True)(X), -model(X))
