"""A module that was traced without examples answers each call as one traced on that call would."""

import copy

import pytest
import torch
from support import assert_same, data, module, never_runs
from torch import fx, nn

import fxhooks


def gives(value):
    """A leaf, since it branches on data, that returns ``value``."""
    return module(lambda self, x: value if x.sum() < 1e9 else x)


def appends(self, x, seen):
    if x.sum() < 1e9:
        seen.append(x)
    return x


def passes_on(self, x):
    option = self.source(x)
    return self.user(self.cache(x, []), option=option)  # the leaf's append makes a guard miss


USERS = {
    "local": lambda self, x, option: x + 1 if option is None else x * 0,
    "keyword": lambda self, x, **named: x + 1 if named.get("option") is None else x * 0,
    "flag": lambda self, x, option: x + 1 if option is False else x * 0,
}


@pytest.mark.parametrize("value", [None, False, True, "text"])
@pytest.mark.parametrize("user", USERS)
def test_a_constant_from_a_leaf_is_itself_after_a_missed_guard(user, value):
    model = module(passes_on, source=gives(value), cache=module(appends), user=module(USERS[user]))
    traced = fxhooks.symbolic_trace(model)
    for _ in range(2):
        assert_same(traced, model, data())


@pytest.mark.parametrize("examples", [None, (torch.ones(3, 4),)])
def test_a_leaf_that_cannot_be_tried_may_return_none(examples, tmp_path):
    def logs(self, x):
        with open(tmp_path / "log", "a") as file:
            file.write("x")

    user = module(USERS["keyword"])
    model = module(passes_on, source=module(logs), cache=module(appends), user=user)
    traced, x = fxhooks.symbolic_trace(model, example_args=examples), data()
    assert torch.equal(traced(x), x + 1)
    assert (tmp_path / "log").read_text() == "x"


def test_an_item_of_an_input_may_be_none():
    user = module(USERS["keyword"])
    model = module(lambda self, batch: self.user(batch[0], option=batch[1]), user=user)
    traced = fxhooks.symbolic_trace(model)
    assert_same(traced, model, (data(), None))
    assert_same(traced, model, (data(), data()))


@pytest.mark.parametrize(
    "asks",
    [lambda x: isinstance(x, fx.Proxy), lambda x: fx._symbolic_trace.is_fx_symbolic_tracing()],
)
def test_a_model_that_asks_whether_it_is_traced_takes_eagers_path(asks):
    model = nn.Sequential(module(lambda self, x: x * 0 if asks(x) else x + 1))
    x = data()
    assert torch.equal(fxhooks.symbolic_trace(model, max_graphs=1)(x), x + 1)
    assert torch.equal(fxhooks.create_feature_extractor(model, ["0"])(x)["0"], x + 1)


def test_code_that_was_whole_for_lack_of_examples_opens_at_the_first_call():
    model = nn.Sequential(module(lambda self, x: x.mean(1) if x.dim() == 3 else x))
    traced, x = fxhooks.symbolic_trace(model), data(2, 3, 4)
    assert list(fxhooks.explain(traced).leaves) == ["0"]
    assert_same(traced, model, x)
    assert [each.leaves for each in fxhooks.explain(traced).graphs] == [{}]
    with never_runs(model[0]):
        traced(x)


def test_a_trace_that_did_not_guess_serves_the_first_call():
    model = nn.Sequential(module(lambda self, x: self.fc(x).view(x.shape[0], -1), fc=nn.ReLU()))
    traced = fxhooks.symbolic_trace(model)
    with never_runs(model[0]):
        traced(data())


def test_llama_stays_causal():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(1, 50, (2, 6))
    want = copy.deepcopy(model)(ids).logits
    torch.testing.assert_close(fxhooks.symbolic_trace(model)(ids).logits, want)
