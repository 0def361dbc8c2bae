"""ForwardHookManager gives torchdistill's io_dict, and an error where that one would mislead."""

import collections
import copy
import gc
import io
import types
import weakref

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import fxhooks
from fxhooks.compat.nn_internals import has_hooks


class Wraps(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x, y):
        return self.wrap(x + y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), nn.Linear(4, 4)
        )
        self.heads = nn.ModuleList([nn.Tanh(), nn.Linear(4, 4)])
        self.single = Wraps(lambda x: (x,))
        self.listed = Wraps(lambda x: [x, -x])
        self.named = Wraps(lambda x: {"out": x})
        self.unused = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x):
        x = self.heads[0](self.heads[1](self.heads[0](self.body(x))))
        x = self.single(x, x)[0]
        return self.named(self.listed(x, y=x)[0], x)["out"]


PATHS = ["body", "body.0", "body.0.0", "body.-1", "heads.0", "heads.-1"]
PATHS += ["single", "listed", "named", "unused"]
FORMS = {
    "eager": lambda model: model,
    "traced": lambda model: fxhooks.symbolic_trace(model),
    "parallel": lambda model: nn.DataParallel(fxhooks.symbolic_trace(model)),
}


@pytest.fixture
def reference():
    return pytest.importorskip("torchdistill.core.forward_hook")


def assert_same(ours, theirs):
    ours = dict(ours) if isinstance(ours, collections.UserDict) else ours
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple):
        for left, right in zip(ours, theirs, strict=True):
            assert_same(left, right)
    else:
        assert torch.equal(ours, theirs) and ours.requires_grad == theirs.requires_grad


def record(manager, model, paths, batches, **options):
    """The raw io_dict, and two pops of it."""
    for path in paths:
        manager.add_hook(model, path, **options)
    for batch in batches:
        model(batch)
    raw = {path: dict(entry) for path, entry in manager.io_dict.items()}
    popped = [manager.pop_io_dict(), manager.pop_io_dict()]
    assert [path for path, _ in manager.hook_list] == paths
    manager.clear()
    return raw, popped


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"requires_input": False},
        {"requires_output": False},
        {"accumulates": True},
        {"accumulates": True, "stacks_accumulated": True},
    ],
    ids=str,
)
def test_the_io_dict_equals_torchdistills_on_the_eager_model(reference, form, options):
    model, batches = Net(), torch.randn(2, 3, 4)
    model.body[0][1].inplace = False  # torchdistill would give overwritten values
    paths = PATHS[:6] if "stacks_accumulated" in options else PATHS
    expected = record(reference.ForwardHookManager("cpu"), model, paths, batches, **options)
    ours = record(fxhooks.ForwardHookManager("cpu"), FORMS[form](model), paths, batches, **options)
    assert_same(ours, expected)


def test_the_other_methods_equal_torchdistills(reference):
    model, x, results = Net(), torch.randn(3, 4), []
    for library in (reference, fxhooks):
        manager = library.ForwardHookManager(torch.device("cpu"))
        manager.add_hook(model, "body")
        manager.add_hook(model, "heads.0", accumulates=True, stacks_accumulated=True)
        model(x)
        from_device = manager.pop_io_dict_from_device(torch.device("cpu"))
        with pytest.raises(KeyError, match="cpu"):
            manager.pop_io_dict_from_device(torch.device("cpu"))
        model(x)
        manager.change_target_device("cpu")
        kept = manager.pop_io_dict()
        model(x)
        manager.change_target_device("meta")
        dropped = manager.pop_io_dict()
        manager.clear()
        results.append([from_device, kept, dropped, manager.io_dict, manager.hook_list])
    assert_same(*results)


@pytest.mark.parametrize("accumulates", [False, True])
def test_the_function_equals_torchdistills(reference, accumulates):
    model, ours, theirs = Net(), {"key": "stale"}, {}
    for library, io_dict in ((fxhooks, ours), (reference, theirs)):
        register = library.register_forward_hook_with_dict
        with register(model.heads[0], "key", True, True, io_dict, accumulates):
            model(torch.ones(3, 4))
    assert_same(ours, theirs)
    assert not has_hooks(model.heads[0])


def test_get_device_index(reference):
    x = torch.ones(1)
    meta = x.to("meta")
    for data in (x, meta, (1, x), {"a": None, "b": (x,)}, [x], collections.deque([x]), None, ()):
        assert fxhooks.get_device_index(data) == reference.get_device_index(data)
    assert fxhooks.get_device_index(("text", x)) == "cpu"


def test_values_of_several_devices_are_gathered_in_device_order(monkeypatch):
    monkeypatch.setattr("fxhooks.recording.manager.gather", lambda values, _: torch.cat(values))
    model, manager = Net(), fxhooks.ForwardHookManager("cpu")
    manager.change_target_device("cuda")
    manager.add_hook(model, "body")
    manager.add_hook(model, "single", accumulates=True)
    a, b = torch.zeros(1), torch.ones(1)
    manager.io_dict["body"]["output"] = {10: b, 2: a}
    manager.io_dict["single"]["output"] = {1: [b, a], 0: [a, a]}
    popped = manager.pop_io_dict()
    assert popped["body"]["output"].tolist() == [0, 1]
    assert [step.tolist() for step in popped["single"]["output"]] == [[0, 1], [0, 0]]


def test_distributed_data_parallel_is_seen_through(tmp_path, monkeypatch):
    if not torch.distributed.is_available():
        pytest.skip("torch.distributed is not built")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model, x = Net(), torch.randn(3, 4)
        wrapped = nn.parallel.DistributedDataParallel(fxhooks.symbolic_trace(model))
        with fxhooks.ForwardHookManager("cpu") as manager:
            manager.add_hook(wrapped, "body")
            wrapped(x)
            assert torch.equal(manager.pop_io_dict()["body"]["output"], model.body(x))
    finally:
        torch.distributed.destroy_process_group()


def test_it_records_on_a_feature_extractor():
    model, x = Net(), torch.randn(3, 4)
    extractor = fxhooks.create_feature_extractor(model, ["heads.1"])
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(extractor, "body.0")
        extractor(x)
        assert torch.equal(manager.pop_io_dict()["body.0"]["output"], model.body[0](x))
        with pytest.raises(fxhooks.FxHooksError, match="has no node 'named'"):
            manager.add_hook(extractor, "named")


def test_leaving_the_context_removes_hooks_and_frees_values_after_an_error():
    model = Net()
    with (
        pytest.raises(ZeroDivisionError, match="on purpose"),
        fxhooks.ForwardHookManager("cpu") as manager,
    ):
        manager.add_hook(model, "")
        output = weakref.ref(model(torch.ones(3, 4)))
        assert manager.io_dict[""]["output"]["cpu"] is output()
        raise ZeroDivisionError("on purpose")
    gc.collect()
    assert output() is None and not has_hooks(model)


@pytest.mark.parametrize("path", ["bdy", "body.2", "body.-3", "body.1.weight", "body..0"])
def test_an_unknown_path_suggests_known_ones(path):
    manager = fxhooks.ForwardHookManager("cpu")
    with pytest.raises(fxhooks.FxHooksError, match=r"Net has no module .* nearest are 'body"):
        manager.add_hook(Net(), path)
    assert not manager.io_dict and not manager.hook_list


def test_contradictory_options_are_refused():
    manager = fxhooks.ForwardHookManager("cpu")
    with pytest.raises(ValueError, match="Either requires_input or requires_output"):
        manager.add_hook(Net(), "body", requires_input=False, requires_output=False)
    with pytest.raises(ValueError, match="requires accumulates=True"):
        manager.add_hook(Net(), "body", stacks_accumulated=True)
    assert not manager.io_dict


@pytest.mark.parametrize("path", ["body", "body.0", "single", "body.-1"])
def test_a_module_that_stock_fx_dissolved_is_refused(path):
    gm = fx.symbolic_trace(Net())
    for root, prefix in ((gm, ""), (nn.DataParallel(gm), ""), (nn.Sequential(gm), "0.")):
        with pytest.raises(fxhooks.FxHooksError, match=r"fxhooks\.attach"):
            fxhooks.ForwardHookManager("cpu").add_hook(root, prefix + path)


def test_the_function_refuses_a_dissolved_module():
    with pytest.raises(fxhooks.HookError, match=r"'body' would never fire.*attach"):
        fxhooks.register_forward_hook_with_dict(fx.symbolic_trace(Net()).body, "body", 1, 1, {})


def test_stock_leaves_record_and_so_does_a_dissolved_module_after_attach():
    model, x = Net(), torch.randn(3, 4)
    gm = fx.symbolic_trace(model)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(gm, "body.1")
        gm(x)
        assert torch.equal(manager.pop_io_dict()["body.1"]["output"], model.body(x))
        attached = fxhooks.attach(fx.symbolic_trace(model.body), model.body)
        manager.add_hook(attached, "0")
        attached(x)
        assert torch.equal(manager.pop_io_dict()["0"]["output"], model.body[0](x))


@pytest.mark.parametrize(
    "take",
    [
        lambda manager: manager.pop_io_dict(),
        lambda manager: manager.pop_io_dict_from_device(torch.device("cpu")),
        lambda manager: manager.io_dict,
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, torch.func.grad], ids=["vmap", "vmap-grad"])
def test_a_tensor_that_escaped_from_vmap_is_never_handed_out(take, transform):
    model, x = Net(), torch.randn(3, 4)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "body", accumulates=True)
        torch.vmap(transform(lambda sample: model(sample).sum()))(x)
        with pytest.raises(fxhooks.HookError, match=r"'body' escaped.*fxhooks\.capture"):
            take(manager)
        model(x)
        assert [each.shape for each in manager.pop_io_dict()["body"]["output"]] == [(3, 4)]


def test_popping_inside_vmap_is_allowed():
    model, x = Net(), torch.randn(3, 4)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "body")
        features = torch.vmap(lambda s: (model(s), manager.pop_io_dict()["body"]["output"])[1])(x)
    torch.testing.assert_close(features, model.body(x))


def test_the_accumulating_and_stacking_paths_have_torchdistills_names():
    model, manager = (
        nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh()),
        fxhooks.ForwardHookManager("cpu"),
    )
    manager.add_hook(model, "0")
    manager.add_hook(model, "1", accumulates=True)
    manager.add_hook(model, "2", accumulates=True, stacks_accumulated=True)
    assert manager._accumulating_module_paths == {"1", "2"}
    assert manager._stacking_module_paths == {"2"}
    manager.clear()
    assert manager._accumulating_module_paths == manager._stacking_module_paths == set()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_in_place_layer_changes_no_record(mode, accumulates, form):
    model, x = Net(), torch.randn(8, 4)
    net, want = FORMS[form](model), model.body[0][0](x)
    with fxhooks.ForwardHookManager("cpu") as manager, mode():
        for path in ("body.0.0", "body.0.1"):
            manager.add_hook(net, path, accumulates=accumulates)
        net(x)
        raw = manager.io_dict["body.0.0"]["output"]["cpu"]
        got = manager.pop_io_dict()
    values = [raw, got["body.0.0"]["output"], got["body.0.1"]["input"]]
    assert_close(values, [[want] if accumulates else want] * 3)


def test_an_overwritten_record_trains_and_another_is_the_models_own():
    model, x, io_dict = Net(), torch.randn(8, 4), {}
    fc = model.body[0][0]
    with (
        fxhooks.register_forward_hook_with_dict(fc, "fc", False, True, io_dict),
        fxhooks.register_forward_hook_with_dict(model.listed, "list", False, True, io_dict),
    ):
        result = model(x)
    got, want = io_dict["fc"]["output"]["cpu"], fc(x)
    assert_close(*(torch.autograd.grad(each.square().sum(), fc.weight) for each in (got, want)))
    (gradient,) = torch.autograd.grad(result.sum(), io_dict["list"]["output"][None][0])
    assert_close(gradient, torch.ones(8, 4))


class Box:
    def __init__(self, value):
        self.value = value


def test_a_plain_object_is_recorded_as_it_was_returned():
    model, x = Wraps(Box), torch.ones(2, requires_grad=True)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "")
        own = model(x, x).value
        assert manager.pop_io_dict()[""]["output"].value is own
        model(x, x).value.zero_()
        assert manager.pop_io_dict()[""]["output"].value.tolist() == [2, 2]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_the_model_records_only_into_a_manager_that_was_copied_with_it(duplicate):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "0")
        want = model(x)
        duplicate(model)(x + 1)
        twin, its_manager = duplicate((model, manager))
        other = twin(x + 2)
        assert_close(manager.pop_io_dict()["0"], {"input": x, "output": want})
    assert_close(its_manager.pop_io_dict()["0"]["output"], other)
    its_manager.clear()
    assert not has_hooks(twin[0])


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_model_is_recorded(is_warm):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(8, 4)
    compiled, want = torch.compile(model, backend="eager", fullgraph=True), model[0](x)
    if is_warm:
        compiled(x)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(compiled, "0")
        for _ in range(12):  # more than Dynamo compiles versions of one function
            compiled(x)
            assert_close(manager.pop_io_dict()["0"], {"input": x, "output": want})


def test_a_path_may_lead_through_a_plain_object():
    model, x = nn.Sequential(), torch.randn(3, 4)
    model.frozen = types.SimpleNamespace(fc=nn.Linear(4, 4))
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "frozen.fc")
        want = model.frozen.fc(x)
        assert manager.pop_io_dict()["frozen.fc"]["output"] is want


def test_a_wrong_argument_is_named():
    manager = fxhooks.ForwardHookManager("cpu")
    with pytest.raises(TypeError, match="target_device must be a torch.device"):
        fxhooks.ForwardHookManager(None)
    with pytest.raises(ValueError, match="target_device must be .* not 'gpu'"):
        manager.change_target_device("gpu")
    with pytest.raises(TypeError, match="root_module must be an nn.Module, not 'body'"):
        manager.add_hook("body", Net())
    with pytest.raises(TypeError, match="module_path must be a string"):
        manager.add_hook(Net(), 0)


def test_a_write_that_autograd_does_not_count_changes_no_record():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "")
        model(x).data.zero_()
        recorded = manager.pop_io_dict()[""]["output"]
    assert_close(recorded, model(x))
