"""A node hook fires however its module comes to run, and leaves nothing behind."""

import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from support import Block, Net, data, module
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fxhooks

NAME = "blocks.0.add"


def double(node, args, output):
    return output * 2


def by_hand(model, x):
    """The result of a ``Net`` when the sum in its first block is doubled."""
    first, x = model.blocks[0], model.stem(x)
    x = first.act((first.fc(x) * first.gain + x) * 2) * first.scale
    return model.head(model.blocks[1](x))


def attributes(model):
    return [{key for key in vars(each) if "compile" not in key} for each in model.modules()]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: model.forward(x),
        lambda model, x: model.head(model.blocks(model.stem(x))),
        lambda model, x: nn.Sequential(model)(x),
        lambda model, x: copy.deepcopy(model)(x),
        lambda model, x: pickle.loads(pickle.dumps(model))(x),
        lambda model, x: fxhooks.symbolic_trace(model)(x),
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.compile(model, backend="eager")(x),
        lambda model, x: (model(x), torch.export.export(model, (x,)).module()(x))[1],
    ],
)
def test_a_hook_fires_however_the_model_is_called(call):
    model, x = Net(), data()
    want, before = by_hand(model, x), attributes(model)
    with fxhooks.register_node_hook(model, NAME, double):
        torch.testing.assert_close(call(model, x), want)
    assert attributes(model) == before


def test_a_module_that_was_traced_before_the_hook_fires_it_and_then_returns_to_its_graph():
    model, x = Net(), data()
    traced, plain, want = fxhooks.symbolic_trace(model), model(x), by_hand(model, x)
    with fxhooks.register_node_hook(model, NAME, double):
        assert torch.equal(traced(x), want)
    assert torch.equal(traced(x), plain)
    assert len(fxhooks.explain(traced).graphs) == 1


@pytest.mark.parametrize(
    "tool", [fx.symbolic_trace, lambda m: fxhooks.strip(fxhooks.symbolic_trace(m))]
)
def test_a_tool_that_would_lose_the_hook_raises(tool):
    model = Net()
    fxhooks.register_node_hook(model, NAME, double)
    with pytest.raises(fxhooks.FxHooksError, match="node hook|`forward` of"):
        tool(model)


@pytest.mark.parametrize("name", ["add", "act_1", "table.mul"])
@pytest.mark.parametrize("registered_above", [False, True])
def test_stock_fx_refuses_a_hook_in_code_that_it_would_trace_through(name, registered_above):
    table = module(lambda self: self.weight * 2, weight=nn.Parameter(torch.ones(4)))
    model = module(lambda s, x: s.act(s.act(x + s.table())), act=nn.Tanh(), table=table)
    where = (nn.Sequential(model), f"0.{name}") if registered_above else (model, name)
    with fxhooks.register_node_hook(*where, double):
        assert repr(model).startswith(type(model).__name__)
        with pytest.raises(fxhooks.HookError, match="would be lost in this trace"):
            fx.symbolic_trace(model)
    assert torch.equal(fx.symbolic_trace(model)(x := data()), model(x))


def test_stock_fx_keeps_a_hook_on_a_layer_of_the_root():
    model, x = nn.Sequential(nn.Tanh()), data()
    with fxhooks.register_node_hook(model, "0", double):
        assert torch.equal(fx.symbolic_trace(model)(x), x.tanh() * 2)


def test_a_copy_of_a_block_takes_its_hook_and_not_the_model():
    model, x = Net(), data()
    with fxhooks.register_node_hook(model, NAME, double):
        block, want = copy.deepcopy(model.blocks[0]), model.blocks[0](x)
        assert len(pickle.dumps(model.blocks[0])) < len(pickle.dumps(model)) / 2
    assert torch.equal(block(x), want) and not torch.equal(model.blocks[0](x), want)


def test_a_replica_runs_on_its_own_weights():
    model, x = Net(), data()
    with fxhooks.register_node_hook(model.blocks[0], "add", double):
        replica = model.blocks[0]._replicate_for_data_parallel()
        replica.gain = torch.zeros(4)
        assert torch.equal(replica(x), (x * 2).tanh() * 2)


def test_a_hooked_model_keeps_its_signature_and_is_freed():
    model = Net()
    handle, freed = fxhooks.register_node_hook(model, NAME, double), weakref.ref(model)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    model(data())
    del model
    gc.collect()
    assert freed() is None
    handle.remove()


@pytest.mark.parametrize("trace", [False, True])
def test_a_hook_on_a_path_runs_after_the_modules_own_hooks(trace):
    model, x = nn.Sequential(nn.Identity()), data()
    net = fxhooks.symbolic_trace(model) if trace else model
    with fxhooks.register_node_hook(net, "0", double):
        model[0].register_forward_hook(lambda m, a, out: out + 1)
        assert torch.equal(net(x), (x + 1) * 2)


def test_what_a_hook_computes_is_not_counted():
    model, x = nn.Sequential(module(lambda self, x: self.inner(x + 1) + 2, inner=nn.Tanh())), data()
    model[0].register_forward_pre_hook(lambda m, args: args[0] + 0)
    model[0].inner.register_forward_hook(lambda m, a, out: out + 0)
    with (
        fxhooks.register_node_hook(model, "0.add", lambda n, a, out: out + 0),
        fxhooks.register_node_hook(model[0], "add_1", double),
    ):
        assert torch.equal(model(x), ((x + 1).tanh() + 2) * 2)


def test_a_layer_on_its_fast_path_still_shows_its_children():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x, seen = data(2, 3, 8), []
    with torch.no_grad(), fxhooks.register_node_hook(layer, "linear1", lambda *a: seen.append(1)):
        layer(x)
    assert seen == [1]


def test_threads_do_not_disturb_each_other():
    model, x, wrong = Net(), data(), []
    want = by_hand(model, x)

    def work():
        for _ in range(50):
            with fxhooks.register_node_hook(model, "blocks.1.mul_1", lambda *_: None):
                wrong.extend([1] * (not torch.equal(model(x), want)))

    with fxhooks.register_node_hook(model, NAME, double):
        threads = [threading.Thread(target=work) for _ in range(3)]
        [each.start() for each in threads], [each.join() for each in threads]
    assert not wrong and attributes(model) == attributes(Net())


# Checkpoints


def round_the_model(net, x, reentrant):
    return checkpoint(net, x, use_reentrant=reentrant)


def round_the_blocks(self, x, reentrant):
    return self.head(checkpoint(self.blocks, self.stem(x), use_reentrant=reentrant))


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_recomputation_has_the_hooks_of_its_forward_pass(hooked_in, inside, reentrant, trace):
    parts, x = Net(), data().requires_grad_()
    result = by_hand(parts, x) if hooked_in == "forward" else parts(x)
    (want,) = torch.autograd.grad(result.sum(), x)
    model = module(round_the_blocks, **dict(parts.named_children())) if inside else parts
    args = (x, reentrant) if inside else (x,)
    net = fxhooks.symbolic_trace(model, example_args=args) if trace else model

    def loss():
        return (net(*args) if inside else round_the_model(net, x, reentrant)).sum()

    if hooked_in == "forward":
        with fxhooks.register_node_hook(net, NAME, double):
            computed = loss()
        computed.backward()
    else:
        computed = loss()
        with fxhooks.register_node_hook(net, NAME, double):
            computed.backward()
    torch.testing.assert_close(x.grad, want)


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("way", ["composable", "wrapper"])
def test_a_block_can_be_checkpointed_after_it_is_hooked(way, trace):
    from torch.distributed._composable import checkpoint as composable
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, x = Net(), data()
    want = torch.autograd.grad(by_hand(model, x).sum(), model.stem.weight)
    net = fxhooks.symbolic_trace(model) if trace else model
    with fxhooks.register_node_hook(net, NAME, double):
        model.blocks[0] = (composable if way == "composable" else checkpoint_wrapper)(
            model.blocks[0]
        )
        loss = net(x).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, model.stem.weight), want)
    assert not any("forward" in vars(each) for each in model.modules())


# A traced module, where no graph runs


class WithMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def features(self, x):
        return self.block(x) - 1

    def twice(self, x):
        return self.features(x), self.features(x)

    def forward(self, x, scale=None):
        return self.features(x if scale is None else x * scale).exp()


@pytest.mark.parametrize("name", ["sub", "block.add", "block.fc", "block"])
def test_a_method_fires_the_hooks_that_forward_does(name):
    traced, x = fxhooks.symbolic_trace(WithMethods()), data()
    plain = traced.features(x)
    with fxhooks.register_node_hook(traced, name, double):
        want = traced(x).log()
        torch.testing.assert_close([traced.features(x), *traced.twice(x)], [want] * 3)
    assert not torch.allclose(want, plain)


def test_a_method_whose_frames_are_named_like_those_of_forward():
    class Renamed(nn.Module):
        forward = lambda self, x: self.features(x) * 3  # noqa: E731
        features = lambda self, x: x * 5  # noqa: E731
        features.__name__ = "features"

    traced, x = fxhooks.symbolic_trace(Renamed()), data()
    for name, factor in (("mul", 10), ("mul_1", 5)):
        with fxhooks.register_node_hook(traced, name, double):
            torch.testing.assert_close([traced(x), traced.features(x)], [x * 30, x * factor])


@pytest.mark.parametrize("operation", ["sub", "mul"])
def test_a_method_refuses_to_skip_an_edit(operation):
    traced = fxhooks.symbolic_trace(WithMethods())
    node = next(each for each in traced.graph.nodes if each.name == operation)
    node.update_arg(1, 5)
    traced.recompile()
    with pytest.raises(fxhooks.HookError, match="edits to the nodes of"):
        traced.features(data())


def test_hooks_fire_when_the_models_own_forward_serves():
    model, x = WithMethods(), data()
    traced = fxhooks.symbolic_trace(model, max_graphs=1)
    with fxhooks.register_node_hook(traced, ["sub", "block.add"], double):
        want = traced(x * 3)
        with pytest.warns(fxhooks.EagerFallbackWarning, match="max_graphs=1"):
            assert torch.equal(traced(x, 3), want)
    fxhooks.register_node_hook(traced, "x", double)
    with pytest.raises(fxhooks.HookError, match="no operation on tensors"):
        traced(x, 3)


def test_a_compiled_leaf_does_not_skip_a_hook():
    model, x = Net(), data()
    want = by_hand(model, x)
    model.blocks.compile(backend="eager")
    traced = fxhooks.symbolic_trace(model, example_args=(x,))
    traced(x)
    with fxhooks.register_node_hook(traced, NAME, double):
        assert torch.equal(traced(x), want)


# Lists, keywords, hook points

NETS = {"eager": lambda m: m, "traced": fxhooks.symbolic_trace, "stock": fx.symbolic_trace}


@pytest.mark.parametrize("kind", NETS)
def test_keywords_can_be_read_and_replaced(kind):
    net, x, seen = NETS[kind](nn.Sequential(module(lambda self, x: x.sum(dim=0)))), data(), []

    def look(node, args, kwargs, output):
        seen.append((node.meta["name"], kwargs))

    with (
        fxhooks.register_node_hook(net, ["0.sum", "*.sum"], look, with_kwargs=True),
        fxhooks.register_node_pre_hook(
            net, "0.sum", lambda n, a, k: (a, {"dim": 1}), with_kwargs=True
        ),
    ):
        assert torch.equal(net(x), x.sum(1))
    assert seen == [("0.sum", {"dim": 1})]
    assert torch.equal(net(x), x.sum(0))


@pytest.mark.parametrize("kind", NETS)
def test_listed_hooks_can_be_removed(kind):
    model, x = Net(), data()
    net, want = NETS[kind](model), model(x)
    net.stem.register_forward_pre_hook(lambda m, a, k: ((a[0] * 0,), k), with_kwargs=True)
    fxhooks.register_node_hook(net, NAME, double)
    found = fxhooks.list_hooks(net)
    assert {(each.name, each.kind) for each in found} == {
        ("stem", "forward pre-hook"),
        (NAME, "node hook"),
    }
    assert "double" in repr(found)
    [each.remove() for each in found]
    assert torch.equal(net(x), want) and fxhooks.list_hooks(net) == []


@pytest.mark.parametrize("kind", ["eager", "traced"])
def test_a_hook_point_is_a_module_that_goes_along_with_a_copy(kind):
    model, x = Net(), data()
    net, want, plain, before = NETS[kind](model), by_hand(model, x), model(x), attributes(model)
    with fxhooks.add_hook_points(net, "blocks.*.add"):
        twin = copy.deepcopy(net)
        twin.get_submodule(NAME).register_forward_hook(double)
        assert torch.equal(twin(x), want) and torch.equal(net(x), plain)
        with fxhooks.register_node_hook(net, NAME, double):
            assert torch.equal(net(x), want)
    assert attributes(model) == before


def test_a_hook_point_cannot_hide_a_method():
    model = nn.Sequential(module(lambda self, x: x.float()))
    with pytest.raises(fxhooks.HookError, match="has an attribute 'float'"):
        fxhooks.add_hook_points(model, "0.float")
    assert not fxhooks.list_hooks(model)


def test_names_reach_a_traced_module_inside_a_wrapper():
    model, x = Net(), data()
    wrapper = module(lambda self, x: self.inner(x) + 0, inner=fxhooks.symbolic_trace(model))
    for name in (f"inner.{NAME}", "**.0.add"):
        with fxhooks.register_node_hook(wrapper, name, double):
            assert torch.equal(wrapper(x), by_hand(model, x))


def test_the_models_own_hooks_fire_before_those_of_its_traced_module():
    model, x = nn.Sequential(module(lambda self, x: x + 1)), data()
    fxhooks.register_node_hook(model, "0.add", double)
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "0.add", lambda n, a, out: out + 5)
    assert torch.equal(traced(x), (x + 1) * 2 + 5)


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("kind", ["node hook", "module hook"])
def test_a_call_from_inside_a_hook_takes_no_number_of_the_pass(kind, trace):
    model, x = Net(), data()
    net, want = fxhooks.symbolic_trace(model, leaf_modules="blocks") if trace else model, model(x)

    def lens(_, args, output):
        model.blocks[1](output)

    if kind == "node hook":
        fxhooks.register_node_hook(net, NAME, lens)
    else:
        model.blocks[0].register_forward_hook(lens)
    with fxhooks.register_node_hook(net, "blocks.1.mul_1", double):
        torch.testing.assert_close(net(x) - model.head.bias, (want - model.head.bias) * 2)


def test_a_hook_fires_when_its_modules_forward_is_called_directly():
    model, x = (
        module(lambda self, x: self.block.forward(x), block=module(lambda s, x: x + 1)),
        data(),
    )
    with fxhooks.register_node_hook(model, "block.add", double):
        assert torch.equal(model(x), (x + 1) * 2)


def test_a_hook_stays_with_its_module_when_another_takes_that_place():
    model, x = Net(), data()
    handle, old = fxhooks.register_node_hook(model, NAME, double), model.blocks[0]
    model.blocks[0] = Block()
    want = model(x)
    with fxhooks.register_node_hook(model, "blocks.0.mul", lambda *_: None):
        assert torch.equal(model(x), want)
    handle.remove()
    assert "forward" not in vars(old) and attributes(model) == attributes(Net())


def test_a_shallow_copy_runs_on_its_own_members():
    model, x = module(lambda self, x: x * self.scale, scale=2.0), data()
    with fxhooks.register_node_hook(model, "mul", double):
        other = copy.copy(model)
        other.scale = 5.0
        assert torch.equal(other(x), x * 10)


def test_hooks_of_two_roots_share_an_attention():
    attend = module(lambda self, x: nn.functional.scaled_dot_product_attention(x, x, x))
    model, x, seen = nn.Sequential(attend), data(1, 1, 3, 4), []
    want = model(x) * 2
    fxhooks.register_node_hook(model, "0.attention_weights", double)
    fxhooks.register_node_hook(attend, "attention_scores", lambda *_: seen.append(1))
    torch.testing.assert_close(model(x), want)
    assert seen == [1]


@pytest.mark.parametrize("attend", ["fused", "layer"])
def test_hooks_of_two_roots_count_the_attentions_of_a_module_alike(attend):
    def forward(self, x):
        if attend == "layer":
            return self.softmax(self.softmax(x))
        fused = nn.functional.scaled_dot_product_attention
        return fused(fused(x, x, x), x, x)

    inner, seen = module(forward, softmax=nn.Softmax(-1)), []
    model = nn.Sequential(inner)
    fxhooks.register_node_hook(model, "0.attention_weights_1", lambda *_: seen.append("outer"))
    fxhooks.register_node_hook(inner, "attention_weights_1", lambda *_: seen.append("inner"))
    model(data(1, 1, 3, 4))
    assert sorted(seen) == ["inner", "outer"]


@pytest.mark.parametrize("name", ["layers.0", "layers.0.linear1", "layers.1.add"])
def test_a_padded_batch_stays_on_the_encoders_fast_path(name):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding, seen = data(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), []
    with torch.no_grad():
        want = encoder(x, src_key_padding_mask=padding)
        with fxhooks.register_node_hook(encoder, name, lambda *_: seen.append(1)):
            torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), want)
    assert seen == [1]


@pytest.mark.parametrize("name", ["add", "eq"])
def test_a_type_error_in_a_hook_on_an_operator_is_the_hooks(name):
    model = module(lambda self, x: (x + x, x == x))
    fxhooks.register_node_hook(model, name, lambda node, output: None)
    with pytest.raises(TypeError, match="takes 2 positional arguments"):
        model(data())


def test_a_decorator_may_run_other_code_than_the_forward():
    def sine(forward):
        return functools.wraps(forward)(lambda self, x: x.sin())

    model, x = nn.Sequential(module(sine(lambda self, x: x))), data()
    with fxhooks.register_node_hook(model, "0.sin", double):
        assert torch.equal(model(x), x.sin() * 2)


def test_own_code_may_hold_a_higher_order_operator():
    def forward(self, x):
        return torch.cond(x.sum() > -1e9, torch.sin, torch.cos, (x,)).tanh()

    model, x = module(forward), data()
    with fxhooks.register_node_hook(model, "tanh", double):
        assert torch.equal(model(x), x.sin().tanh() * 2)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize("trace", [False, True])
def test_a_checkpoint_written_by_hand_recomputes_with_the_hook(trace):
    block = module(lambda self, x: x.sin())
    model = module(lambda self, x: Recomputed.apply(self.block, x), block=block)
    net, x = fxhooks.symbolic_trace(model) if trace else model, data().requires_grad_()
    with fxhooks.register_node_hook(net, "block.sin", double):
        loss = net(x).sum()
    loss.backward()
    torch.testing.assert_close(x.grad, x.detach().cos() * 2)


def test_a_copy_of_a_block_lists_the_hook_that_it_took_along():
    model, x = Net(), data()
    want = model.blocks[0](x)
    with fxhooks.register_node_hook(model, NAME, double):
        block = copy.deepcopy(model.blocks[0])
    (found,) = fxhooks.list_hooks(block)
    found.remove()
    assert torch.equal(block(x), want) and "forward" not in vars(block)
