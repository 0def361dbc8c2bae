"""A traced module is an instance of its model's class, whose methods reach the graph."""

import abc
import copy
import functools
import inspect
import io
import pickle
import threading
import warnings
from collections import OrderedDict

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, never_runs
from torch import fx, nn
from torch.package import PackageExporter
from torch.utils.checkpoint import checkpoint

import fxhooks


def negate(node, args, output):
    return -output


class Student(Net, abc.ABC):
    temperature = 1.0
    subclasses = ()

    def __init_subclass__(cls):
        Student.subclasses += (cls,)

    def __init__(self, temperature=5.0):
        super().__init__()
        self.temperature = temperature

    def predict(self, x):
        return self(x) / self.temperature

    def features(self, x):
        return self.blocks(self.stem(x))

    def both(self, x):
        return self.features(x), self(x), self.features(x)


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_methods_run_on_the_graph_with_the_models_attributes(clone):
    model, x = Student(), data()
    traced = clone(fxhooks.symbolic_trace(model))
    assert isinstance(traced, Student) and isinstance(traced, fx.GraphModule)
    assert not isinstance(model, type(traced)) and not Student.subclasses
    assert (traced.temperature, type(traced).temperature) == (5.0, 1.0)
    assert inspect.signature(traced.forward) == inspect.signature(model.forward)
    want = model.predict(x)
    traced(x)  # a loaded module traces again at its first call
    with fxhooks.register_node_hook(traced, "head", negate), never_runs(model):
        assert_equal(traced.predict(x), -want)


def test_calling_the_class_builds_a_plain_model():
    made = type(fxhooks.symbolic_trace(Student()))(2.0)
    assert type(made) is Student and made.temperature == 2.0
    assert type(fxhooks.symbolic_trace(nn.Sequential(Block(), Block()))[1:]) is nn.Sequential


def test_the_models_own_graph_code_and_meta_reach_its_methods():
    class Named(Net):
        def describe(self):
            self.meta = {"seen": True}
            return self.graph, self.code, self.meta

    model = Named()
    model.graph, model.code, model.meta = "edges", 7, {}
    traced = fxhooks.symbolic_trace(model)
    assert traced.describe() == ("edges", 7, {"seen": True}) and model.meta == {"seen": True}
    assert isinstance(traced.graph, fx.Graph) and "def forward" in traced.code and not traced.meta


def test_overrides_of_module_methods_run():
    class Stubborn(Net):
        def eval(self):
            super().eval()
            self.stem.train()
            return self

        def __del__(self):
            deleted.append(type(self))

    deleted = []
    model = Stubborn()
    traced = fxhooks.symbolic_trace(model)
    assert traced.eval() is traced and model.stem.training and not model.training
    traced.__del__()
    assert not deleted


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_the_roots_own_call_runs_round_the_graph(name):
    def call(self, x, gain=2):
        return getattr(super(cls, self), name)(x + 1) * gain

    cls = type("Wrapped", (Net,), {name: call})
    model, x = cls(), data()
    traced = fxhooks.symbolic_trace(model, example_args=x)
    model.register_forward_hook(lambda module, args, out: out + (module is model))
    want = model(x, 3)
    with never_runs(model):
        assert_equal(traced(x, 3), want)
    assert_equal(torch.export.export(traced, (x,)).module()(x), model(x))


def test_a_leafs_own_call_impl_runs():
    class Doubling(nn.Tanh):
        def _call_impl(self, x):
            return super()._call_impl(x) * 2

    model = nn.Sequential(Doubling())
    assert_same(fxhooks.symbolic_trace(model, leaf_modules=Doubling), model, data())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_root_hook_is_given_the_object_that_it_was_registered_on(kind):
    model, seen = Net(), []
    traced = fxhooks.symbolic_trace(model)
    for owner in (model, traced):
        getattr(owner, f"register_{kind}_hook")(lambda module, *_: seen.append(module))
    traced(data().requires_grad_()).sum().backward()
    assert [id(each) for each in seen] == [id(model), id(traced)]


def test_a_table_of_global_hooks_that_is_replaced(monkeypatch):
    model, seen = Net(), []
    traced = fxhooks.symbolic_trace(model)
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", OrderedDict())
    nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m).__name__))
    model(data())
    want, seen[:] = list(seen), []
    traced(data())
    assert seen == want


def test_the_traced_forward_can_replace_the_models():
    model, x = Student(), data()
    twin, traced = copy.deepcopy(model), fxhooks.symbolic_trace(model)
    model.forward = traced.forward
    with fxhooks.register_node_hook(traced, "head", negate):
        assert_equal(model.predict(x), -twin.predict(x))
        model.blocks[0].scale = twin.blocks[0].scale = 3
        assert_equal(model(x), -twin(x))
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(clone(x), twin(x))


def test_a_forward_that_leads_back_to_the_traced_module_is_a_clear_error():
    model = Net()
    traced = fxhooks.symbolic_trace(model, max_graphs=1)
    model.forward = lambda x: traced.forward(x) * 2
    with warnings.catch_warnings(), pytest.raises(fxhooks.GuardError, match="calls its traced"):
        warnings.simplefilter("ignore")
        model(data())


def test_a_method_is_traced_without_the_roots_hooks():
    model, x = Student(), data()
    traced = fxhooks.symbolic_trace(model.features)
    model.register_forward_hook(lambda *_: 1 / 0)
    model.blocks[0].scale = 3
    assert_equal(traced(x), model.features(x))
    traced.register_forward_hook(lambda module, args, out: out * 0)
    assert not traced(x).any() and len(model._forward_hooks) == 1


# Methods that call children directly


@pytest.mark.parametrize(
    ("name", "path"),
    [("blocks.1.mul_1", "blocks.1"), ("blocks.1", "blocks.1"), ("blocks.0.fc", "blocks.0.fc")],
)
def test_node_hooks_fire_once_in_a_child_that_a_method_calls(name, path):
    model, x = Student(), data()
    traced = fxhooks.symbolic_trace(model)
    with model.get_submodule(path).register_forward_hook(negate):
        want = model.both(x)
    before = [dict(vars(each)) for each in model.modules()]
    with fxhooks.register_node_hook(traced, name, negate):
        assert_equal(traced.both(x), want)
        assert_equal(traced.blocks(model.stem(x)), model.features(x))
    assert_equal(traced.both(x), model.both(x))
    assert [list(vars(each)) for each in model.modules()] == list(map(list, before))


def test_hooks_in_a_child_and_below_it_all_fire():
    model, x, seen = Student(), data(), []
    traced = fxhooks.symbolic_trace(model)
    names = ["blocks.1.fc", "blocks.1.mul", "blocks.1.act", "blocks.1"]
    for name in names:
        fxhooks.register_node_hook(traced, name, lambda *_, name=name: seen.append(name))
    assert_equal(traced.features(x), model.features(x))
    assert seen == names


@pytest.mark.parametrize(("name", "path"), [("stem", "stem"), ("blocks.1.mul_1", "blocks.1")])
def test_a_compiled_method_fires_node_hooks(name, path):
    model, x = Student(), data()
    traced = fxhooks.symbolic_trace(model)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: traced.both(x), backend="eager")
    assert_equal(compiled(x), model.both(x))
    with model.get_submodule(path).register_forward_hook(negate):
        want = model.both(x)
    with fxhooks.register_node_hook(traced, name, negate):
        assert_equal(compiled(x), want)


def test_other_threads_and_copies_are_not_routed():
    class Busy(Student):
        def meanwhile(self, x):
            results = [copy.deepcopy(self.blocks)(x), pickle.loads(pickle.dumps(self.blocks))(x)]
            thread = threading.Thread(target=lambda: results.append(self.blocks(x)))
            thread.start()
            thread.join()
            return results

    Student.subclasses = ()
    model, x = Busy(), data()
    traced = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(traced, "blocks.1.add", negate):
        assert_equal(traced.meanwhile(x), [model.blocks(x)] * 3)


def test_a_method_that_checkpoints_a_hooked_child_has_eagers_gradient():
    class Frugal(Net):
        def features(self, x):
            return checkpoint(self.blocks, self.stem(x), use_reentrant=False)

    def gradient(net):
        return torch.autograd.grad(net.features(x).sum(), model.stem.weight)

    model, x = Frugal(), data()
    with model.blocks[0].register_forward_hook(lambda m, args, out: out.exp()):
        want = gradient(model)
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "blocks.0.mul_1", lambda n, args, out: out.exp())
    assert_equal(gradient(traced), want)


def test_an_edit_in_a_child_that_a_method_calls_is_refused():
    traced = fxhooks.symbolic_trace(Student())
    traced.graph.find_nodes(op="call_module", target="blocks.1.act")[0].target = "blocks.1.fc"
    traced.recompile()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        traced.predict(data())
    with pytest.raises(fxhooks.HookError, match="blocks.1"):
        traced.features(data())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_under_a_checkpoint_also_shapes_the_gradient(reentrant):
    class Frugal(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant) if self.training else block(x)
            return x

    def gradients(net):
        model.zero_grad()
        net(x).square().sum().backward()
        return [p.grad.clone() for p in model.blocks.parameters()]

    model, x = Frugal(), data()
    with model.blocks[0].register_forward_hook(lambda m, args, out: out.exp()):
        want = gradients(model)
    for mode in (True, False):
        traced = fxhooks.symbolic_trace(model.train(mode), example_args=x).train()
        fxhooks.register_node_hook(traced, "blocks.0.mul_1", lambda n, args, out: out.exp())
        assert_equal(gradients(traced), want)


def checkpointed(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return checkpoint(functools.partial(forward, self), x, use_reentrant=False)

    return wrapper


class FrugalBlock(Block):
    forward = checkpointed(Block.forward)


@pytest.mark.parametrize("method", ["forward", "features"])
def test_hooks_in_a_block_that_checkpoints_its_own_forward(method):
    def gradient(net):
        return torch.autograd.grad(getattr(net, method)(x).sum(), model.stem.weight)

    model, x, calls = Student(), data(), []
    model.blocks[0] = block = FrugalBlock()
    traced = fxhooks.symbolic_trace(model, example_args=x)
    with block.fc.register_forward_hook(negate), block.register_forward_hook(negate):
        want = gradient(model)
    block.register_forward_pre_hook(lambda *_: calls.append(1))
    for name in ("blocks.0.fc", "blocks.0.mul_1"):
        fxhooks.register_node_hook(traced, name, negate)
    assert_equal(gradient(traced), want)
    assert calls == [1]


# Tools that cannot take a traced module say so


def test_a_custom_codegen_is_refused_and_a_body_transformer_is_used():
    model, x = Net(), data()
    traced = fxhooks.symbolic_trace(model)
    traced.graph.on_generate_code(lambda _: lambda body: ["x = x + 1\n", *body])
    traced.recompile()
    with fxhooks.register_node_hook(traced, "head", negate):
        assert_equal(traced(x), -model(x + 1))
    traced.graph.set_codegen(type("Custom", (fx.CodeGen,), {})())
    with pytest.raises(fxhooks.HookError, match="Custom.*strip"):
        traced.recompile()


def test_torch_package_is_pointed_to_strip():
    traced = fxhooks.symbolic_trace(Net())
    with PackageExporter(io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("stripped", "model.pkl", fxhooks.strip(traced))
        with pytest.raises(fxhooks.HookError, match="strip"):
            exporter.save_pickle("traced", "model.pkl", traced)


def test_a_method_that_was_read_before_a_hook_was_added_fires_it():
    class Encoder(nn.Sequential):
        def encode(self, x):
            return self[0](x)

    traced = fxhooks.symbolic_trace(Encoder(module(lambda self, x: x.cos() + 1)))
    encode = traced.encode
    fxhooks.register_node_hook(traced, "0.cos", lambda node, args, out: out * 0)
    assert encode(torch.rand(2)).tolist() == [1, 1]
