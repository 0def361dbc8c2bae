"""capture returns what ordinary hooks see in a loop over samples."""

import copy
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.compat.nn_internals import has_hooks


class Calls(nn.Module):
    def __init__(self, body, **children):
        super().__init__()
        self.body = body
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.body(self, *args)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(4, 32), nn.Tanh()), nn.Linear(32, 1))


@pytest.fixture(params=["eager", "traced"])
def model(request):
    return network() if request.param == "eager" else fxhooks.symbolic_trace(network())


def loss_of(model):
    return lambda x: model(x).square().sum()


def with_ordinary_hooks(model, path, x):
    seen, module = {}, model.get_submodule(path)
    with (
        module.register_forward_hook(lambda _, i, o: seen.update(input=i[0], output=o)),
        module.register_full_backward_hook(
            lambda _, i, o: seen.update(grad_input=i[0], grad_output=o[0])
        ),
    ):
        x = x.clone().requires_grad_()
        torch.autograd.grad(loss_of(model)(x), x)
    return seen


def in_a_loop(path, samples):
    eager = network()
    rows = [with_ordinary_hooks(eager, path, sample) for sample in samples]
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


def test_4096_samples_under_vmap_equal_a_loop_with_ordinary_hooks(model):
    samples = torch.randn(4096, 4)
    losses, io = vmap(fxhooks.capture(model, "0.0", fn=loss_of(model), grads=True))(samples)
    assert io["0.0"]["input"].shape == (4096, 4)
    assert io["0.0"]["grad_output"].shape == (4096, 32)
    assert_close(io["0.0"], in_a_loop("0.0", samples))
    assert_close(losses, model(samples).square().sum(-1))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(map(has_hooks, model.modules()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_every_module_under_nested_vmap(model, mode):
    samples = torch.randn(2, 3, 4)
    with mode():
        _, io = vmap(vmap(fxhooks.capture(model, ["", "**"], fn=loss_of(model), grads=True)))(
            samples
        )
    assert list(io) == ["", "0", "0.0", "0.1", "1"]
    for path, entry in io.items():
        flat = {key: value.flatten(0, 1) for key, value in entry.items()}
        assert_close(flat, in_a_loop(path, samples.flatten(0, 1)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_without_a_transform(model, mode, frozen):
    x = torch.randn(3, 4)
    model.requires_grad_(not frozen)
    with mode():
        loss, io = fxhooks.capture(model, "0", fn=loss_of(model), grads=True)(x)
    assert_close(io["0"], with_ordinary_hooks(network(), "0", x))
    assert loss.requires_grad == (mode is torch.enable_grad)


def test_the_result_can_still_be_backpropagated(model):
    x, eager = torch.randn(3, 4), network()
    fxhooks.capture(model, "**", fn=loss_of(model), grads=True)(x)[0].backward()
    loss_of(eager)(x).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


@pytest.mark.parametrize("grads", [False, True])
def test_per_sample_gradients_with_functional_call(model, grads):
    samples, params = torch.randn(5, 4), dict(model.named_parameters())
    params = {name: value.detach() for name, value in params.items()}

    def loss(params, x):
        return functional_call(model, params, (x,)).square().sum()

    run = fxhooks.capture(model, "0.0", fn=loss, grads=grads)
    found, io = vmap(grad(run, has_aux=True), in_dims=(None, 0))(params, samples)
    assert_close(found, vmap(grad(loss), in_dims=(None, 0))(params, samples))
    expected = in_a_loop("0.0", samples)
    assert_close(io["0.0"], {key: expected[key] for key in io["0.0"]})
    assert len(io["0.0"]) == (4 if grads else 2)


def test_an_ensemble_gets_a_gradient_for_each_member_at_a_shared_input(model):
    members = [network(), network()]
    nn.init.ones_(members[1][1].weight)
    params, _ = torch.func.stack_module_state(members)
    x = torch.randn(4)
    run = fxhooks.capture(
        model, "0", fn=lambda p: functional_call(model, p, (x,)).square().sum(), grads=True
    )
    expected = [with_ordinary_hooks(member, "0", x)["grad_input"] for member in members]
    assert_close(vmap(run)(params)[1]["0"]["grad_input"], torch.stack(expected))


@pytest.mark.parametrize("jacobian", [jacrev, torch.func.jacfwd])
def test_captured_values_and_gradients_can_be_differentiated(model, jacobian):
    x, eager = torch.randn(4), network()
    run = fxhooks.capture(model, "0", fn=loss_of(model), grads=True)
    found = jacobian(lambda x: run(x)[1]["0"])(x)
    assert_close(found["output"], jacrev(eager[0])(x))
    assert_close(found["grad_input"], torch.func.hessian(loss_of(eager))(x))


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
def test_a_later_in_place_operation_changes_neither_value_nor_gradient(transform):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1))
    gentle, x = nn.Sequential(model[0], nn.ReLU(), model[2]), torch.randn(2, 3, 4)
    _, io = transform(fxhooks.capture(model, "*", fn=loss_of(model), grads=True))(x)
    for path in io:
        assert_close(io[path], with_ordinary_hooks(gentle, path, x))


def test_what_a_module_does_to_its_arguments_in_place_reaches_the_caller():
    def fill(_, x, found):
        found.append(x.relu_() * 2)

    def outer(module, x):
        x, found = x * 1, [x]
        module.inner(x, found)
        return (x + found[0] + found[1]).sum()

    model, x = Calls(outer, inner=Calls(fill)), torch.randn(8)
    result, io = fxhooks.capture(model, "inner", grads=True)(x)
    assert_close(result, model(x))
    assert_close(io["inner"]["grad_input"][0], 3.0 * (x > 0))


def change_the_output(module, x):
    module.inner(x).mul_(3)
    return x


def change_the_input(module, x):
    alias = module.inner(x)
    x[..., 0] = 0
    x += 1
    return alias


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("change", [change_the_output, change_the_input])
@pytest.mark.parametrize(
    "inner", [nn.Identity(), nn.Sequential(nn.Identity(), nn.Unflatten(-1, (2, 2)))]
)
def test_an_output_that_is_an_alias_of_the_input_stays_one(mode, transform, change, inner):
    model = Calls(lambda m, x: change(m, m.fc(x)).square().sum(), fc=nn.Linear(4, 4), inner=inner)
    x = torch.randn(3, 4, requires_grad=True)
    with mode():
        result, io = transform(fxhooks.capture(model, "**", grads=True))(x)
    assert_close(result.sum(), model(x))
    assert_close(io["fc"]["grad_input"], torch.autograd.grad(model(x), x)[0])


def test_a_call_with_gradients_off_has_none():
    model = Calls(lambda m, x: (x + torch.no_grad()(m.fc)(x)).sum(), fc=nn.Linear(2, 2))
    _, io = fxhooks.capture(model, "fc", grads=True)(torch.ones(2))
    assert io["fc"]["grad_input"] is None and io["fc"]["grad_output"] is None


def test_a_resnet_with_its_in_place_operations():
    torchvision = pytest.importorskip("torchvision")
    model, x = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32, requires_grad=True)
    traced = fxhooks.symbolic_trace(model)
    run = fxhooks.capture(traced, "**", fn=lambda x: loss_of(traced)(x[None]), grads=True)
    losses, io = vmap(run)(x)
    expected = with_ordinary_hooks(model, "layer2", x)
    assert_close(losses.sum(), loss_of(model)(x))
    assert_close({k: v[:, 0] for k, v in io["layer2"].items()}, expected, rtol=1e-3, atol=1e-3)


def test_the_gradient_of_an_input_counts_only_the_way_through_the_module():
    model = Calls(lambda m, x: (m.double_it(x) + x).sum(), double_it=Calls(lambda _, x: 2 * x))
    _, io = fxhooks.capture(model, "double_it", grads=True)(torch.ones(2))
    assert io["double_it"]["grad_input"].tolist() == [2, 2]


def test_values_that_are_not_floating_point_tensors_keep_their_place():
    inner = Calls(lambda m, ids, mask: (m.table(ids), None), table=nn.Embedding(5, 2))
    model = Calls(lambda m, ids: m.inner(ids, None)[0].sum(), inner=inner)
    run, ids = fxhooks.capture(model, "inner", grads=True), torch.tensor([[0, 1], [2, 3]])
    for (_, io), gap in ((run(ids), None), (vmap(run)(ids), ())):
        entry = io["inner"]
        assert entry["input"][1] == entry["output"][1] == entry["grad_output"][1] == gap
        assert entry["grad_input"] == (gap, gap)
        assert torch.equal(entry["input"][0], ids)
        assert torch.equal(entry["grad_output"][0], torch.ones(2, 2, 2))


def test_modules_that_run_twice_or_never_or_have_two_names():
    shared = nn.Tanh()
    model = Calls(lambda m, x: m.b(m.a(x)).sum(), a=shared, b=shared, idle=nn.Tanh())
    x = torch.randn(3, 2)
    _, io = vmap(fxhooks.capture(model, "*", grads=True))(x)
    assert io["idle"] == {}
    assert_close(io["a"], io["b"])
    assert_close(io["a"]["input"], x.tanh())
    assert_close([call["input"] for call in io["a"]["calls"]], [x, x.tanh()])
    assert_close(io["a"]["calls"][0]["grad_output"], 1 - x.tanh().tanh() ** 2)


def test_batch_norm_and_checkpointing_work_without_a_transform():
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(5, 4)
    model = copy.deepcopy(plain).requires_grad_(False)
    run = fxhooks.capture(
        model, "2", fn=lambda x: checkpoint(loss_of(model), x, use_reentrant=False), grads=True
    )
    assert_close(run(x)[1]["2"], with_ordinary_hooks(plain, "2", x))


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
def test_a_capture_inside_a_capture(model, transform):
    inner, x = fxhooks.capture(model, "1", fn=loss_of(model), grads=True), torch.randn(3, 4)
    outer = fxhooks.capture(model, "0", fn=lambda x: inner(x)[0], grads=True)
    assert_close(transform(outer)(x)[1]["0"], with_ordinary_hooks(network(), "0", x))


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("derivative", [grad, torch.func.jacfwd])
def test_a_loss_on_the_models_own_derivative(model, transform, derivative):
    def loss(x):
        return derivative(lambda x: model(x).sum())(x).square().sum()

    x, eager = torch.randn(3, 4), network()
    _, io = transform(fxhooks.capture(model, "0.0", fn=loss, grads=True))(x)
    hidden = eager[0][0](x)
    slope = (1 - hidden.tanh() ** 2) * eager[1].weight @ eager[0][0].weight
    assert_close(io["0.0"]["output"], hidden)
    assert_close(io["0.0"]["grad_output"], torch.autograd.grad(slope.square().sum(), hidden)[0])


def test_a_call_from_a_hook_has_its_own_values(model):
    run = fxhooks.capture(model, "0", fn=loss_of(model), grads=True)
    x, y, inner = torch.randn(3, 4), torch.randn(2, 4), []

    def reenter(_, args, output):
        if len(output) == len(x):
            inner.append(run(y)[1])

    model.get_submodule("0.0").register_forward_hook(reenter)
    assert_close(run(x)[1]["0"], with_ordinary_hooks(network(), "0", x))
    assert_close(inner, [{"0": with_ordinary_hooks(network(), "0", y)}])


def test_threads_do_not_see_each_other(model):
    run = fxhooks.capture(model, "0", fn=loss_of(model), grads=True)
    batches = [torch.randn(size, 4) for size in (1, 2, 3)]
    all_inside = threading.Barrier(4, timeout=30)
    meet = model.get_submodule("0.1").register_forward_hook(lambda *_: (all_inside.wait(), None)[1])
    with meet, ThreadPoolExecutor(4) as pool:
        bystander = pool.submit(model, torch.ones(7, 4))
        results = list(pool.map(vmap(run), batches))
    assert torch.equal(bystander.result(), network()(torch.ones(7, 4)))
    for batch, (_, io) in zip(batches, results, strict=True):
        assert_close(io["0"], in_a_loop("0", batch))
    assert not any(map(has_hooks, model.modules()))


def test_calls_that_fail_leave_no_hook_and_no_tensor(model):
    outputs = []

    def loss(x):
        output = model(x)
        outputs.append(weakref.ref(output))
        if len(outputs) % 2:
            raise ZeroDivisionError("on purpose")
        return output.sum()

    run = fxhooks.capture(model, "**", fn=loss, grads=True)
    for _ in range(10):
        with pytest.raises(ZeroDivisionError, match="on purpose"):
            run(torch.ones(4))
        run(torch.ones(4))
    gc.collect()
    assert not any(output() is not None for output in outputs)
    assert not any(map(has_hooks, model.modules()))


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
def test_stop_ends_the_call_once_all_is_recorded(model, transform):
    x, later = torch.randn(3, 4), []
    model[1].register_forward_pre_hook(lambda *_: later.append(None))
    result, io = transform(fxhooks.capture(model, ["0.1", "0.0"], stop=True))(x)
    assert result == (() if transform is vmap else None) and not later
    assert_close(io["0.1"]["output"], network()[0](x))
    assert_close(model(x), network()(x))
    assert not any(map(has_hooks, model[0].modules()))


def test_stop_passes_handlers_and_regions_and_does_not_wait_for_containers():
    ran = []

    def body(module, x):
        try:
            with torch.no_grad():
                x = module.layers[0](x)
        except Exception:
            ran.append("handler")
        ran.append("rest")

    model = Calls(body, layers=nn.ModuleList([nn.Tanh()]))
    assert fxhooks.capture(model, "**", stop=True)(torch.ones(1))[1]["layers"] == {}
    assert not ran and torch.is_grad_enabled()


def test_stop_ends_its_own_capture_and_not_one_inside_it(model):
    inner, after = fxhooks.capture(model, "1", stop=True), []
    outer = fxhooks.capture(model, "0.0", fn=lambda x: after.append(inner(x)), stop=True)
    assert outer(torch.ones(4))[1]["0.0"]["output"].shape == (32,) and not after


def test_stop_gives_none_even_if_a_selected_module_never_runs():
    model = Calls(lambda m, x: m.used(x), used=nn.Tanh(), idle=nn.Tanh())
    result, io = fxhooks.capture(model, "*", stop=True)(torch.ones(1))
    assert result is None and io["idle"] == {} and "output" in io["used"]


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
def test_keep_applies_to_values_and_gradients(model, transform):
    x = torch.randn(3, 4)
    run = fxhooks.capture(model, "0", fn=loss_of(model), grads=True, keep=lambda t: t[..., :2] * 2)
    expected = with_ordinary_hooks(network(), "0", x)
    assert_close(transform(run)(x)[1]["0"], {k: v[:, :2] * 2 for k, v in expected.items()})


class TakesKeywords(nn.Module):
    def forward(self, *, x, gain):
        return x.mul_(gain)


@pytest.mark.parametrize("trace", [lambda model: model, fxhooks.symbolic_trace])
def test_keyword_inputs_are_copied_before_the_call(trace):
    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0](x=x + 0, gain=2)

    run, x = fxhooks.capture(trace(Outer(TakesKeywords())), "0"), torch.randn(3, 2)
    assert_close(run(x)[1]["0"], {"input": (), "kwargs": {"x": x, "gain": 2}, "output": x * 2})
    assert_close(vmap(run)(x)[1]["0"]["kwargs"], {"x": x, "gain": ()})


def test_bad_arguments_say_what_to_do():
    model, x = network(), torch.randn(3, 4)
    with pytest.raises(fxhooks.FxHooksError, match=r"has no .* '0\.2'.* The nearest"):
        fxhooks.capture(model, "0.2")
    with pytest.raises(TypeError, match="Pass a function that calls the model as fn="):
        fxhooks.capture(loss_of(model), "0")
    with pytest.raises(TypeError, match="keep must be callable"):
        fxhooks.capture(model, "0", keep=True)
    with pytest.raises(ValueError, match="stop=True ends the call before"):
        fxhooks.capture(model, "0", stop=True, grads=True)
    with pytest.raises(fxhooks.HookError, match=r"scalar.*shape \[3, 1\]"):
        fxhooks.capture(model, "0", grads=True)(x)
    with pytest.raises(fxhooks.HookError, match=r"'0' would never fire.*attach"):
        fxhooks.capture(fx.symbolic_trace(model), "0")
    for grads in (False, True):
        with pytest.raises(fxhooks.HookError, match="Apply vmap to the captured function"):
            fxhooks.capture(model, "0", fn=lambda x: vmap(model)(x).sum(), grads=grads)(x)


class Box:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_tensors_of_plain_objects_are_copied(mode):
    def double(_, box):
        box.value.mul_(2)
        return [box]

    model = Calls(lambda m, x: m.inner(Box(x + 0))[0].value.add_(100), inner=Calls(double))
    with mode():
        entry = fxhooks.capture(model, "inner")(torch.ones(1))[1]["inner"]
    assert (entry["input"].value.item(), entry["output"][0].value.item()) == (1, 2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cache_is_copied_once_for_all_layers_and_not_at_every_step(mode):
    def steps(module, cache):
        return [layer(cache) for _ in range(2) for layer in (module.a, module.b)]

    model = Calls(steps, a=Calls(lambda *_: None), b=Calls(lambda *_: None))
    with mode():
        cache = Box(torch.ones(2))
        io = fxhooks.capture(model, "*")(cache)[1]
    (a_first, a_second), (b_first, _) = ([c["input"] for c in io[p]["calls"]] for p in "ab")
    assert a_first.value is b_first.value and a_first.value is not cache.value
    assert a_second is not cache and a_second.value is a_first.value


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("tool", ["capture", "manager"])
def test_a_growing_cache_is_recorded_as_it_was_at_each_step_in_linear_memory(tool, mode):
    def append(_, cache, token):
        cache.value = torch.cat([cache.value, token], 1)
        if cache.value.size(1) == 40:  # as a beam search reorders it
            cache.value = cache.value.flip(0)
        states.append(cache.value.clone())

    def generate(module, tokens):
        cache = Box(tokens[:, :0])
        return [module.step(cache, token) for token in tokens.split(1, 1)]

    model, tokens, states = Calls(generate, step=Calls(append)), torch.randn(2, 100, 3), []
    with mode(), fxhooks.ForwardHookManager("cpu") as manager:
        if tool == "capture":
            calls = fxhooks.capture(model, "step")(tokens)[1]["step"]["calls"]
            given = [call["input"] for call in calls]
        else:
            manager.add_hook(model, "step", accumulates=True)
            model(tokens)
            given = manager.pop_io_dict()["step"]["input"]
    recorded = [cache.value for cache, _ in given]
    assert_close(recorded[1:], states[:-1], rtol=0, atol=0)
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in recorded}
    assert sum(each.nbytes() for each in storages.values()) < 5 * tokens.nbytes


def test_two_caches_that_start_alike_keep_their_own_records():
    def fork(module, x):
        first, second = Box(x[:1]), Box(x[:1])
        module.look(first)
        first.value = second.value = x[:2]
        module.look(first), module.look(second)
        first.value, second.value = x[:3], x[[0, 1, 3]]
        module.look(first), module.look(second)

    model, x = Calls(fork, look=Calls(lambda *_: None)), torch.arange(4.0)
    calls = fxhooks.capture(model, "look")(x)[1]["look"]["calls"]
    assert [call["input"].value.tolist() for call in calls[-2:]] == [[0, 1, 2], [0, 1, 3]]


@pytest.mark.parametrize("keep", [lambda t: t, torch.Tensor.detach, torch.Tensor.cpu])
def test_keep_never_returns_the_models_own_memory(keep):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True)), torch.randn(3, 4)
    assert_close(fxhooks.capture(model, "0", keep=keep)(x)[1]["0"]["output"], model[0](x))


def test_a_loss_on_what_is_kept_inside_a_checkpoint_trains():
    body, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True)), torch.randn(3, 4)
    run = fxhooks.capture(
        body, "0", fn=lambda: checkpoint(body, x, use_reentrant=False), keep=torch.square
    )
    result, io = run()
    losses = (result + io["0"]["output"]).sum(), (body(x) + body[0](x).square()).sum()
    assert_close(*(torch.autograd.grad(loss, body[0].weight) for loss in losses))


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start(), thread.join()
    return results[0]


@pytest.fixture
def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # its thread is older than any capture
        yield lambda work: pool.submit(work).result()


@pytest.fixture
def through_a_queue():
    """A thread that is handed work in a way that Python knows nothing of, as autograd's are."""
    tasks, results = queue.Queue(), queue.Queue()

    def serve():
        for work in iter(tasks.get, None):
            try:
                results.put(work())
            except Exception as error:
                results.put(error)

    thread = threading.Thread(target=serve)
    thread.start()
    yield lambda work: (tasks.put(work), results.get(timeout=30))[1]
    tasks.put(None)
    thread.join()


def test_threads_that_the_model_starts_are_recorded(in_a_pool):
    x, start, submit = torch.randn(3, 4), threading.Thread.start, ThreadPoolExecutor.submit
    for hand_over in (in_a_thread, in_a_pool, lambda work: in_a_pool(lambda: in_a_thread(work))):
        model = Calls(lambda m, x, to=hand_over: to(lambda: m.net(x)).square().sum(), net=network())
        _, io = fxhooks.capture(model, "net.0", grads=True)(x)
        assert_close(io["net.0"], with_ordinary_hooks(network(), "0", x))
    assert (threading.Thread.start, ThreadPoolExecutor.submit) == (start, submit)


def test_another_caller_of_a_part_is_not_recorded(through_a_queue):
    def body(module, x):
        through_a_queue(lambda: module.fc(x + 1))
        return module.fc(x)

    model, x = Calls(body, fc=nn.Linear(4, 4)), torch.randn(3, 4)
    assert_close(fxhooks.capture(model, "fc")(x)[1]["fc"], {"input": x, "output": model.fc(x)})


def test_work_that_cannot_be_told_from_another_callers_is_an_error(through_a_queue):
    model = Calls(lambda m, x: through_a_queue(lambda: m.fc(x)), fc=nn.Linear(4, 4))
    with pytest.raises(fxhooks.HookError, match="'fc' ran only on a thread that this call did not"):
        fxhooks.capture(model, "*")(torch.ones(4))


def test_a_checkpoint_is_recomputed_on_autograds_own_thread(through_a_queue, monkeypatch):
    model, x, differentiate = network(), torch.randn(3, 4), torch.autograd.grad
    want = with_ordinary_hooks(model, "0.0", x)
    monkeypatch.setattr(
        torch.autograd, "grad", lambda *a, **k: through_a_queue(lambda: differentiate(*a, **k))
    )
    loss = lambda: checkpoint(loss_of(model), x, use_reentrant=False)  # noqa: E731
    assert_close(fxhooks.capture(model, "0.0", fn=loss, grads=True)()[1]["0.0"], want)


@pytest.mark.parametrize("how", ["wrapper", "fn", "in place", "forward", "child"])
def test_a_model_that_is_compiled_and_warm(how):
    model, x, graphs = network(), torch.randn(3, 4), []
    options = {"backend": lambda gm, _: lambda *args: (graphs.append(gm), gm(*args))[1]}
    torch.compiler.reset()
    called = torch.compile(model, **options) if how in ("wrapper", "fn") else model
    if how == "in place":
        model = called = Calls(lambda m, x: m.net(x), net=network())
        model.compile(**options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "child":
        model[0] = torch.compile(model[0], **options)
    called(x)
    run = fxhooks.capture(called if how == "wrapper" else model, nn.Tanh, fn=called)
    (entry,) = run(x)[1].values()
    assert_close(entry["output"], network()[0](x))
    called(x)
    assert len(graphs) == 2 and graphs[0] is graphs[1]


def test_stop_runs_always_call_hooks_from_the_inside_out(model):
    log = []
    for path in ("", "0"):
        module = model.get_submodule(path)
        module.register_forward_hook(lambda *_, path=path: log.append(path), always_call=True)
    model[0].register_forward_hook(lambda *_: log.append("plain"))
    result, io = fxhooks.capture(model, "0.0", stop=True)(torch.ones(4))
    assert log == ["0", ""] and result is None and "output" in io["0.0"]


def test_stop_survives_a_handler_that_wraps_errors():
    def body(module, x):
        try:
            return module.fc(x)
        except Exception as error:
            raise RuntimeError("the layer failed") from error

    model = Calls(body, fc=nn.Tanh())
    model.register_forward_hook(lambda *_: None, always_call=True)
    assert fxhooks.capture(model, "fc", stop=True)(torch.zeros(1))[1]["fc"]["output"] == 0


@pytest.mark.parametrize("transform", [lambda run: run, vmap], ids=["plain", "vmap"])
def test_has_aux_and_first_order_gradients(model, transform):
    def loss(x):
        logits = model(x)
        return logits.square().sum(), {"logits": logits}

    x = torch.randn(3, 4)
    (value, aux), io = transform(fxhooks.capture(model, "1", fn=loss, grads=True, has_aux=True))(x)
    assert_close(io["1"]["grad_output"], 2 * aux["logits"])
    assert value.requires_grad and not any(each.requires_grad for each in io["1"].values())
    run = fxhooks.capture(model, "1", fn=loss_of(model), grads=True, create_graph=True)
    (second,) = torch.autograd.grad(transform(run)(x)[1]["1"]["grad_output"].sum(), model[1].bias)
    assert second.item() == 6
    with pytest.raises(fxhooks.HookError, match=r"has_aux=True needs fn to return \(loss, aux\)"):
        fxhooks.capture(model, "1", fn=loss_of(model), grads=True, has_aux=True)(x)


def test_a_change_of_shape_in_place_reaches_the_caller():
    def outer(module, x):
        y = x * 1
        module.inner(y)
        return (y.mul_(2) * torch.tensor([1.0, 2.0])).sum()

    model, x = Calls(outer, inner=Calls(lambda _, y: y.unsqueeze_(1) + 0)), torch.ones(2)
    assert fxhooks.capture(model, "inner", grads=True)(x)[0] == model(x) == 12


def test_only_the_keys_that_are_named(model):
    x, twice = torch.randn(3, 4), lambda x: loss_of(model)(x + 1) + loss_of(model)(x)
    want = with_ordinary_hooks(network(), "0", x)
    for key in ("input", "output", "grad_input", "grad_output"):
        run = fxhooks.capture(model, "0", fn=twice, grads=True, only=key)
        assert_close(run(x)[1]["0"], {key: want[key]})
    entry = fxhooks.capture(model, "0", only=["output", "calls"])(x)[1]["0"]
    assert_close(entry, {"output": want["output"], "calls": [{"output": want["output"]}]})
    with pytest.raises(ValueError, match="only must name .* Gradients need grads=True"):
        fxhooks.capture(model, "0", only=["grad_output"])


def test_a_container_is_an_error_and_a_module_that_does_not_run_a_warning():
    model = Calls(lambda m, x: m.layers[0](x), layers=nn.ModuleList([nn.Tanh(), nn.ReLU()]))
    with pytest.raises(fxhooks.HookError, match=r"never called.*'layers\.\*'.*'layers\.1'"):
        fxhooks.capture(model, "layers")
    with pytest.warns(fxhooks.UnreachableHookWarning, match="never reached 'layers.1', so"):
        assert fxhooks.capture(model, ["layers.0", "layers.1"])(torch.ones(1))[1]["layers.1"] == {}


def test_new_data_for_an_argument_reaches_the_caller():
    def binarize(_, x):
        x.data = x.data.sign()
        return x * 2

    def outer(module, x):
        y = x * 1
        return (module.inner(y) + y).sum()

    model, x = Calls(outer, inner=Calls(binarize)), torch.full((1,), 5.0)
    assert fxhooks.capture(model, "inner", grads=True)(x)[0] == model(x) == 3


def test_a_write_that_no_operator_makes_is_refused_with_gradients():
    def clip(_, x):
        x.detach().numpy().clip(max=0, out=x.detach().numpy())
        return x * 2

    def outer(module, x):
        y = x * 1
        return (module.inner(y) + y).sum()

    run = fxhooks.capture(Calls(outer, inner=Calls(clip)), "inner", grads=True)
    with pytest.raises(fxhooks.HookError, match="written to from outside PyTorch's operators"):
        run(torch.ones(2))
