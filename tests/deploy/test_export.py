"""export, up to the compiler: the graphs that it would compile, and what it refuses."""

import copy
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from deploy.exported_models import Trainee, Zoo, register_flat_hook, replace_all
from torch import nn
from torch.nn.utils import parametrizations, prune

import fxhooks
from fxhooks.deploy import package
from fxhooks.deploy.export import export
from fxhooks.deploy.taps import listening, tap
from fxhooks.deploy.trials import Trial, no_run
from fxhooks.errors import HookError, TraceError, UnknownNameError
from fxhooks.objects.nesting import tensors_in


@pytest.fixture
def graphs(monkeypatch, tmp_path):
    """``export`` without the compilation, which test_model.py covers."""
    written = SimpleNamespace()

    def write(programs, points, _):
        written.main, written.for_one, written.points = programs[0], programs[-1], list(points)

    monkeypatch.setattr(package, "write", write)

    def graphs(model, args, where="*"):
        export(model, args, tmp_path / "model.pt2", where=where)
        return written

    return graphs


class Calls(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.body = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.body(self, *args)


def assert_runs_as_eager(program, model, args, replace=None):
    """``replace`` is the side and path of a hook that replaces every tensor."""

    def listener(index, tensors):
        site = program.sites[index]
        hooked = ("post" if site.is_output else "pre", site.path) == replace
        return replace_all(tensors) if hooked else tensors

    with torch.no_grad(), listening(listener):
        actual = program.exported.module()(no_run(), *tensors_in(copy.deepcopy(args)))[:-1]
    handle = replace and register_flat_hook(
        model.get_submodule(replace[1]), replace[0], replace_all
    )
    expected = tensors_in(model(*copy.deepcopy(args)))
    if handle:
        handle.remove()
    torch.testing.assert_close(list(actual), expected)


def change_the_original(self, x):
    y = x * 1
    view = self.part(y)
    y += 1
    return view, y


def change_a_view_of_the_result(self, x):
    y = x * 1
    first, second = self.part(y[:, :2]), self.part(y.t())
    first[:, 0] = 5
    torch.neg(second, out=second)
    return y, first, second


def change_the_input(self, x):
    self.part(x).mul_(2)
    return x + 1


@pytest.mark.parametrize(
    "body", [change_the_original, change_a_view_of_the_result, change_the_input]
)
def test_changes_in_place_cross_a_tap_unless_a_hook_replaced_the_tensor(graphs, body):
    model = Calls(body, part=nn.Identity())
    program = graphs(model, torch.randn(2, 4)).main
    for replace in (None, ("pre", "part"), ("post", "part")):
        assert_runs_as_eager(program, model, (torch.randn(3, 4),), replace)


def test_a_hook_may_change_in_place_only_what_nothing_else_reads(graphs):
    def body(self, x):
        y = self.first(x)
        return self.second(y) + y

    model = Calls(body, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    sites = graphs(model, torch.randn(2, 4)).main.sites
    assert [site.shared for site in sites] == [(False,), (False,), (True,), (False,)]


@pytest.mark.parametrize("batch", [1, 4])
def test_the_batch_dimension_of_each_input_is_found(graphs, batch):
    def body(self, x, h, table, scale):
        return self.rnn(x, h)[0] @ table * scale

    def example(size):
        return torch.randn(size, 3, 2), torch.randn(1, size, 4), torch.randn(4, 5), 0.5

    model = Calls(body, rnn=nn.GRU(2, 4, batch_first=True))
    program = graphs(model, example(batch)).main
    assert program.batch_dims == (0, 1, None)
    assert_runs_as_eager(program, model, example(7))


def test_a_sequence_first_rnn(graphs):
    model = nn.LSTM(2, 4)
    program = graphs(model, torch.randn(3, 2, 2), "").main
    assert program.batch_dims == (1,)
    assert_runs_as_eager(program, model, (torch.randn(3, 5, 2),), ("post", ""))


def test_a_transformer_with_a_padding_mask(graphs):
    def example(size):
        return torch.randn(size, 3, 8), None, torch.arange(3).expand(size, 3).clone() == 2

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    written = graphs(model, example(2), "**")
    assert "layers.0.self_attn.out_proj" not in written.points
    assert_runs_as_eager(written.main, model, example(5), ("post", "layers.0.linear1"))


def test_a_branch_on_a_batch_of_one_is_kept(graphs):
    model = Calls(lambda self, x: x if x.shape[0] == 1 else self.part(x), part=nn.Tanh())
    written = graphs(model, torch.randn(2, 4))
    assert_runs_as_eager(written.for_one, model, (torch.randn(1, 4),))
    assert_runs_as_eager(written.main, model, (torch.randn(3, 4),))


def test_a_slice_of_two_samples_needs_another_program_for_a_batch_of_one(graphs):
    model = Calls(lambda self, x: self.part(x - x[:2].mean(0)), part=nn.Tanh())
    written = graphs(model, torch.randn(5, 4))
    assert_runs_as_eager(written.for_one, model, (torch.randn(1, 4),))
    assert [len(trial.inputs[0]) for trial in written.main.trials] == [2, 3, 5]


def test_a_compiled_program_that_differs_at_one_size_replaces_no_file(monkeypatch, tmp_path):
    def compiled(run, x):
        for site in (0, 1):
            tap([x, run], run, site)
        return x * min(len(x), 2) / 2, run

    monkeypatch.setattr(package, "_compile", lambda *_: None)
    monkeypatch.setattr(package, "write_package", lambda draft, _: Path(draft).write_text("new"))
    monkeypatch.setattr(package, "load_package", lambda *_: compiled)
    path = tmp_path / "model.pt2"
    path.write_text("earlier")
    with pytest.raises(TraceError, match=r"over 1%.* shapes \[\[1, 4\]\]"):
        export(nn.Identity(), torch.randn(3, 4), path, where="")
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_a_path_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match="path must be a str or a Path, not a NoneType"):
        export(nn.Identity(), torch.ones(2), None, where="")


def test_a_batch_of_one_is_refused_where_eager_refuses_it(graphs):
    assert graphs(nn.BatchNorm1d(4), torch.randn(2, 4), "").main.batch_of_one == "refused"


@pytest.mark.parametrize(
    "body",
    [lambda self, x: x.view(8), lambda self, x: x if x.shape[0] < 100 else -x],
    ids=["fixed size", "branch"],
)
def test_a_model_that_cannot_take_any_batch_size_says_so(graphs, body):
    model = Calls(lambda self, x: body(self, self.fc(x)), fc=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="Calls is exported for the shapes of the example alone"):
        assert graphs(model, torch.randn(2, 4)).main.batch_dims == (None,)


def test_results_that_are_not_tensors_are_reported(graphs):
    with pytest.warns(UserWarning, match="returns values of type str, and C"):
        graphs(Calls(lambda self, x: (x * 2, "label", None)), torch.randn(2), "")


def test_other_arguments_under_export_are_reported(graphs):
    def body(self, x):
        mask = torch.ones_like(x) if torch.compiler.is_exporting() else None
        return self.part(x, mask)

    model = Calls(body, part=Calls(lambda self, x, mask: x + 1 if mask is None else x + mask))
    with pytest.warns(UserWarning, match="more or fewer tensors than Python's on 'part'"):
        assert_runs_as_eager(graphs(model, torch.randn(2)).main, model, (torch.randn(3),))


def count_in_python(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (count_in_python, "differs from the model, first in the output of the root module"),
        (lambda self, x: x * random.random(), "Python's or NumPy's random numbers"),
        (lambda self, x: x if x.sum() > 0 else -x, "torch.export cannot record Calls"),
    ],
    ids=["state", "random", "branch"],
)
def test_a_model_that_a_graph_cannot_follow(graphs, body, message):
    model = Calls(body, calls=0)
    with pytest.raises(TraceError, match=message):
        graphs(model, torch.ones(2), "")
    assert model.calls == 0
    assert not model._forward_hooks and not model._forward_pre_hooks


def count_to_five(self, x):
    self.calls += 1
    return x if self.calls < 5 else -x


def collect(self, x):
    self.seen.append(x)
    return x if len(self.seen) < 5 else -x


@pytest.mark.parametrize(
    ("body", "what"),
    [
        (count_to_five, "calls"),
        (collect, "seen"),
        (lambda self, x: x if random.random() < 0.9999999 else -x, "Python's random generator"),
    ],
)
def test_python_state_that_two_calls_do_not_show_is_reported(graphs, body, what):
    with pytest.warns(UserWarning, match=f"Calls changes {what} in each call"):
        graphs(Calls(body, calls=0, seen=[]), torch.ones(2), "")


@pytest.mark.filterwarnings("error:Calls changes")
def test_a_cache_that_the_first_call_fills_is_no_state(graphs):
    def body(self, x):
        self.width = self.width or x.shape[-1]
        return x / self.width

    model = Calls(body, width=None)
    assert_runs_as_eager(graphs(model, torch.ones(2, 4), "").main, model, (torch.ones(3, 4),))


def test_a_node_hook_is_refused_and_a_hook_point_is_tapped(graphs):
    model = Calls(lambda self, x: (x + 1).relu())
    refusal = pytest.raises(HookError, match="a node hook on 'add'")
    with fxhooks.register_node_hook(model, "add", lambda *_: None), refusal:
        graphs(model, torch.randn(2), "")
    with fxhooks.add_hook_points(model, "add"):
        program = graphs(model, torch.randn(2), "add").main
        assert_runs_as_eager(program, model, (torch.randn(3),), ("post", "add"))


def test_a_model_that_was_built_in_inference_mode(graphs):
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        assert_runs_as_eager(graphs(model, torch.randn(2, 4)).main, model, (torch.randn(3, 4),))


def test_the_model_the_example_and_the_generator_are_left_as_they_were(graphs):
    model, x = Trainee(), torch.randn(3, 2, 3)
    model.drop.eval()
    tensors = model.state_dict(keep_vars=True)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    graphs(model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(tensors[name] is now for name, now in model.state_dict(keep_vars=True).items())
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda fc: prune.l1_unstructured(fc, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
    ],
)
def test_computed_weights_are_part_of_the_model(graphs, reparametrize):
    model = nn.Sequential(reparametrize(nn.Linear(4, 4))).eval()
    assert_runs_as_eager(graphs(model, torch.randn(2, 4)).main, model, (torch.randn(3, 4),))


def test_export_in_inference_mode(graphs):
    model = Zoo()
    with torch.inference_mode():
        program = graphs(model, (torch.randn(2, 4), {"bias": torch.randn(4)})).main
    assert_runs_as_eager(program, model, (torch.randn(3, 4), {"bias": torch.randn(4)}))


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda m: m[0].register_forward_hook, "a forward hook on module '0'"),
        (lambda m: m.register_forward_pre_hook, "a forward pre-hook on the root module"),
        (lambda m: m[0].register_full_backward_hook, "a backward hook on module '0'"),
        (lambda m: nn.modules.module.register_module_forward_hook, "a global forward hook"),
    ],
)
def test_python_hooks_are_refused(graphs, register, message):
    model, calls = nn.Sequential(nn.Tanh()), []
    with register(model)(lambda *_: calls.append(1)), pytest.raises(HookError, match=message):
        graphs(model, torch.randn(2))
    assert not calls


@pytest.mark.parametrize("where", [["stem", "layers"], nn.ModuleList])
def test_a_module_that_is_never_called(graphs, where):
    with pytest.raises(HookError, match="No hook could fire on module 'layers'"):
        graphs(Zoo(), (torch.randn(2, 4), {"bias": torch.randn(4)}), where)


def test_bad_arguments(tmp_path):
    model, x, path = nn.Sequential(nn.Tanh()), torch.randn(2), tmp_path / "model.pt2"
    with pytest.raises(UnknownNameError, match="matches '1'"):
        export(model, x, path, where="1")
    with pytest.raises(TypeError, match="args must be a tuple"):
        export(model, [x], path, where="0")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        export(torch.tanh, x, path, where="0")
    with pytest.raises(FileNotFoundError, match="Create the directory"):
        export(model, x, tmp_path / "missing" / "model.pt2", where="0")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        export(model, x, tmp_path, where="0")
    with pytest.raises(TraceError, match="lazy module '0' has not run"):
        export(nn.Sequential(nn.LazyLinear(2)), x, path, where="0")
    assert not list(tmp_path.iterdir())


def test_a_buffer_that_holds_nan_is_no_state():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(3, 4)
    model.register_buffer("unset", torch.full((2,), torch.nan))
    trial = Trial([x]).run_model(model, (x,), {})
    assert trial.changed_state == ["0.running_mean", "0.running_var", "0.num_batches_tracked"]
