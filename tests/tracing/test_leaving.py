"""The graphs for tools that cannot trace again, and what FX's tools read from a node."""

import pickle

import pytest
import torch
from support import Net, assert_equal, data, module
from torch import nn
from torch.fx.passes.shape_prop import ShapeProp

import fxhooks
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.runtime.api import graph_for_leaving
from fxhooks.runtime.module import TracedModule


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, mask):
        x = self.fc(x) + 1 if self.training else self.fc(x)
        if not torch.compiler.is_compiling() and mask.all():
            return x
        return x * mask


def leaving(traced, training=None):
    """A module that has nothing but the graph for leaving, and so cannot fall back."""
    model = traced.viewed_model()
    return TracedModule(model, graph_for_leaving(model, traced.graph, training), edited=True)


FULL, PADDED = torch.ones(4, dtype=torch.bool), torch.tensor([True, True, False, False])


@pytest.mark.parametrize("examples", [(data(), FULL), (data(), PADDED)])
@pytest.mark.parametrize("training", [True, False])
def test_one_graph_serves_both_sides_of_a_shortcut(examples, training):
    model, x = Masked(), data()
    general = leaving(fxhooks.symbolic_trace(model, example_args=examples), training)
    assert model.training
    model.train(training)
    for mask in (FULL, PADDED):
        assert_equal(general(x, mask), model(x, mask))
    assert not torch.compiler.is_compiling()


def test_a_graph_that_is_general_already_is_not_traced_again():
    model = Net()
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert graph_for_leaving(model, traced.graph) is traced.graph


def test_inputs_follow_a_model_that_was_saved_and_cast():
    x = torch.full((3, 4), 1234.5)
    saved = pickle.dumps(fxhooks.symbolic_trace(Masked(), example_args=(x, FULL)))
    assert x[0].numpy().tobytes() not in saved
    loaded = pickle.loads(saved).double()
    assert_equal(leaving(loaded)(x.double(), PADDED), loaded.viewed_model()(x.double(), PADDED))


def test_made_up_data_does_not_choose_a_branch():
    def forward(self, x):
        x = x if torch.compiler.is_compiling() else x.contiguous()
        return x + 1 if x.sum() > 20 else x

    model, x = module(forward), torch.full((3,), 9.0)
    assert_equal(leaving(fxhooks.symbolic_trace(model, example_args=x))(x), model(x))


@pytest.mark.parametrize("name", ["DistilBert", "Llama"])
@pytest.mark.parametrize("hidden_states", [False, True])
def test_transformers_take_padded_and_unpadded_masks(name, hidden_states):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = getattr(transformers, f"{name}Config")(vocab_size=9, hidden_size=8, **sizes)
    model = getattr(transformers, f"{name}Model")(config).eval()
    call = {"input_ids": torch.randint(9, (1, 4)), "output_hidden_states": hidden_states}
    call |= {"attention_mask": FULL[None], "use_cache": False}
    general = leaving(fxhooks.symbolic_trace(model, example_kwargs=call))
    for mask in (FULL, PADDED):
        call["attention_mask"] = mask[None]
        assert_equal(general(**call), model(**call))


def test_nodes_have_the_shapes_that_shape_prop_finds():
    x = data()
    traced = fxhooks.symbolic_trace(Net(), example_args=x)
    own = [node for node in traced.graph.nodes if node.op in ("placeholder", "call_module")]
    noted = [node.meta.pop("tensor_meta") for node in own]
    ShapeProp(traced).propagate(x)
    assert noted == [node.meta["tensor_meta"] for node in own]


def test_a_stack_trace_goes_through_each_of_the_models_lines():
    traced = fxhooks.symbolic_trace(Net())
    (node,) = traced.graph.find_nodes(op="call_module", target="blocks.1.fc")
    assert [line.strip() for line in node.stack_trace.splitlines()[1::2]] == [
        "return self.head(self.blocks(self.stem(x)))",
        "out = self.fc(x) * self.gain",
    ]
    assert "tensor_meta" not in node.meta


@pytest.mark.parametrize("examples", [(data(), FULL), (data(), PADDED)])
@pytest.mark.parametrize("engine", ["export", "strict export", "compile"])
def test_a_compiler_gets_the_general_graph_of_an_extractor(engine, examples):
    model, x = module(lambda self, x, mask: self.body(x, mask).sum(), body=Masked()), data()
    extractor = fxhooks.create_feature_extractor(model, ["body"], example_args=examples).eval()
    if engine == "compile":
        compiled = torch.compile(extractor, backend="eager", fullgraph=True)
    else:
        compiled = torch.export.export(extractor, (x, FULL), strict=engine != "export").module()
    for mask in (FULL, PADDED):
        assert_equal(compiled(x, mask)["body"], model.eval().body(x, mask))


def test_a_text_among_the_examples_is_not_saved_with_the_recipe():
    model = module(lambda self, batch: batch["x"] * 2)
    tracer = fxhooks.HookTracer(example_args=({"x": data(), "file": "patient.png"},))
    recipe = provenance_or_blank(tracer.trace(model)).recipe
    assert recipe.inputs["example_args"][0]["file"] == "patient.png"
    assert b"patient" not in pickle.dumps(recipe)


@pytest.mark.parametrize("engine", ["export", "strict export", "compile"])
def test_a_compiler_gets_a_general_graph_with_the_node_hooks(engine):
    x = data()
    traced = fxhooks.symbolic_trace(Masked(), example_args=(x, FULL))
    fxhooks.register_node_hook(traced, "fc", lambda node, args, out: out * 0 + 2)
    if engine == "compile":
        compiled = torch.compile(traced, backend="eager", fullgraph=True)
    else:
        compiled = torch.export.export(traced, (x, FULL), strict=engine != "export").module()
    for mask in (FULL, PADDED):
        assert_equal(compiled(x, mask), torch.full((3, 4), 3.0) * mask)
