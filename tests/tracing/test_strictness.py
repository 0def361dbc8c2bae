"""What the tracer does not understand, it does not trust. Each case is compared with eager."""

import collections
import copy
import dataclasses
import dis
import enum
import functools
import operator
import pathlib
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import Block, assert_same, leaves_of, module, never_runs
from torch import nn
from torch.autograd import forward_ad

import fxhooks

X = torch.tensor([[1.0, -2.0, 3.0, 0.5]])
SCALE = 2.0

places = pytest.mark.parametrize("place", ["root", "child"])
either_way = pytest.mark.parametrize("examples", [None, X], ids=["blind", "examples"])
may_fall_back = pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")


def build(place, forward, **members):
    """A model, and the module in it that has this ``forward``."""
    owner = module(forward, **members)
    return (owner if place == "root" else nn.Sequential(owner)), owner


def graph_count(traced):
    return len(fxhooks.explain(traced).graphs)


@pytest.fixture(autouse=True)
def _restore_grad_mode():
    yield
    torch.set_grad_enabled(True)


# Streams, collectives and settings


@pytest.fixture
def start_a_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    yield lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


def calls_into_c(function, *args):
    called = collections.Counter()
    sys.setprofile(lambda _, event, callee: event == "c_call" and called.update([callee.__name__]))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return called


@places
@either_way
@may_fall_back
@pytest.mark.parametrize(
    "stream",
    [lambda self: self.stream, lambda self: self.streams[0], lambda _: torch.Stream(device="cpu")],
    ids=["attribute", "item", "new"],
)
def test_a_stream_is_waited_for_at_each_call(stream, place, examples):
    def forward(self, x):
        stream(self).synchronize()
        return self.fc(x)

    streams = {"stream": torch.Stream(device="cpu"), "streams": [torch.Stream(device="cpu")]}
    model, _ = build(place, forward, fc=nn.Linear(4, 4), **streams)
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    traced(X)
    assert calls_into_c(traced, X)["synchronize"] == 1
    assert graph_count(traced) <= 1


def collectives_sent_by(model):
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    model(X)
    return count() - before


def gathered(x):
    parts = [torch.zeros_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def gathered_objects(x):
    sizes = [None]
    dist.all_gather_object(sizes, x.shape[0])
    return x * sizes[0]


def reduced_later(x):
    y = x * 2
    dist.all_reduce(y, op=dist.ReduceOp.MAX, async_op=True).wait()
    return y


def after_a_barrier(x):
    dist.barrier()
    return x + dist.get_rank()


@places
@either_way
@may_fall_back
@pytest.mark.parametrize("collective", [gathered, gathered_objects, reduced_later, after_a_barrier])
def test_a_collective_is_sent_at_each_call(collective, place, examples, start_a_group):
    start_a_group()
    model, _ = build(place, lambda self, x: collective(x))
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    for x in (X, X.repeat(2, 1)):
        assert_same(traced, model, x)
    assert collectives_sent_by(traced) == collectives_sent_by(model) > 0


def test_an_extractor_keeps_a_barrier(start_a_group):
    start_a_group()
    model = module(lambda self, x: self.fc(after_a_barrier(x)).sum(), fc=nn.Linear(4, 4))
    extractor = fxhooks.create_feature_extractor(model, ["fc"], example_args=X)
    assert collectives_sent_by(extractor) == 1


@places
def test_a_process_group_that_starts_after_the_trace(place, start_a_group):
    model, _ = build(place, lambda self, x: x * 2 if dist.is_initialized() else x)
    traced = fxhooks.symbolic_trace(model, example_args=X)
    start_a_group()
    assert torch.equal(traced(X), X * 2)
    dist.destroy_process_group()
    assert torch.equal(traced(X), X)


@places
@pytest.mark.parametrize(
    ("read", "write"),
    [
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (lambda: torch.backends.mkldnn.enabled, lambda on: torch.backends.mkldnn.set_flags(on)),
    ],
    ids=["python", "anomaly", "deterministic", "mkldnn"],
)
def test_a_setting_of_pytorch_that_changes_after_the_trace(read, write, place):
    model, _ = build(place, lambda self, x: x * 2 if read() else x)
    traced, before = fxhooks.symbolic_trace(model, example_args=X), read()
    write(not before)
    try:
        assert_same(traced, model, X)
    finally:
        write(before)


def test_a_setting_in_python_that_a_child_switches_round_a_layer():
    def forward(self, x):
        torch.backends.mha.set_fastpath_enabled(False)
        y = self.fc(x)
        torch.backends.mha.set_fastpath_enabled(True)
        return y

    model, owner = build("child", forward, fc=nn.Linear(4, 4))
    traced, seen = fxhooks.symbolic_trace(model, example_args=X), []
    owner.fc.register_forward_hook(
        lambda *_: seen.append(torch.backends.mha.get_fastpath_enabled())
    )
    traced(X)
    assert seen == [False]


def test_the_level_of_forward_differentiation_is_not_a_constant():
    model, _ = build("child", lambda self, x: forward_ad.unpack_dual(x).tangent)
    traced = fxhooks.symbolic_trace(model, example_args=X)
    with forward_ad.dual_level():
        assert torch.equal(traced(forward_ad.make_dual(X, X * 3)), X * 3)


# Context managers in C


def with_a_lock(self, x):
    with self.lock:
        return self.fc(x)


def with_acquire(self, x):
    self.lock.acquire()
    y = self.fc(x)
    self.lock.release()
    return y


@places
@either_way
@pytest.mark.parametrize("forward", [with_a_lock, with_acquire])
def test_a_lock_is_held_round_its_block(forward, place, examples):
    model, owner = build(place, forward, lock=threading.Lock(), fc=nn.Linear(4, 4))
    traced, held = fxhooks.symbolic_trace(model, example_args=examples), []
    owner.fc.register_forward_hook(lambda *_: held.append(owner.lock.locked()))
    traced(X)
    assert held == [True]
    assert not owner.lock.locked()


def test_an_error_frees_the_roots_lock():
    model = module(with_a_lock, lock=threading.Lock(), fc=nn.Linear(4, 4))
    traced = fxhooks.symbolic_trace(model, example_args=X)
    with never_runs(model), pytest.raises(RuntimeError, match="shapes"):
        traced(X[:, :2])
    assert not model.lock.locked()


@places
@may_fall_back
def test_a_device_as_a_context(place):
    def forward(self, x):
        with torch.device("meta"):
            return torch.zeros(x.shape[0])

    assert fxhooks.symbolic_trace(build(place, forward)[0], example_args=X)(X).is_meta


# Objects that cannot be taken apart


@places
@pytest.mark.parametrize(
    ("before", "after", "read"),
    [
        ({(1, 2)}, {(3, 4)}, lambda value: 2 if (1, 2) in value else 3),
        (operator.itemgetter(0), operator.itemgetter(1), lambda value: value([2, 3])),
        ({float: 2}, {int: 2}, lambda value: value.get(float, 3)),
        (str.upper, str.lower, lambda value: ord(value("a"))),
    ],
    ids=["set", "itemgetter", "keys", "descriptor"],
)
def test_an_object_that_is_replaced_by_another_of_its_class(before, after, read, place):
    model, owner = build(place, lambda self, x: x * read(self.setting), setting=before)
    traced = fxhooks.symbolic_trace(model, example_args=X)
    owner.setting = after
    assert_same(traced, model, X)


def chain_of(count, last):
    for _ in range(count):
        last = types.SimpleNamespace(inner=last)
    return last


def end_of(chain):
    return end_of(chain.inner) if hasattr(chain, "inner") else chain


@places
@may_fall_back
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: bytearray([2]), lambda part: part[0], lambda part: part.__setitem__(0, 5)),
        (threading.local, lambda part: getattr(part, "n", 1), lambda part: setattr(part, "n", 5)),
        (
            lambda: chain_of(12, types.SimpleNamespace(n=2)),
            lambda part: end_of(part).n,
            lambda part: setattr(end_of(part), "n", 5),
        ),
    ],
    ids=["bytearray", "thread-local", "deep"],
)
def test_a_part_of_a_config_that_changes_out_of_sight(make, read, change, place):
    config = types.SimpleNamespace(part=make())
    model, _ = build(place, lambda self, x: x * read(self.config.part), config=config)
    traced = fxhooks.symbolic_trace(model, example_args=X)
    change(config.part)
    assert torch.equal(traced(X), X * 5)


class Gain:
    def __init__(self):
        self.n = 2


def with_attribute(value):
    value.n = 2
    return value


def first_of(value):
    return next(iter(value))


@places
@may_fall_back
@pytest.mark.parametrize("is_global", [False, True], ids=["attribute", "global"])
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: {"n": 2}.get, lambda get: get("n"), lambda get: get.__self__.update(n=5)),
        (lambda: frozenset([Gain()]), lambda s: first_of(s).n, lambda s: vars(*s).update(n=5)),
        (lambda: {Gain(): 1}, lambda d: first_of(d).n, lambda d: vars(*d).update(n=5)),
        (lambda: np.array([Gain()]), lambda a: a[0].n, lambda a: vars(a[0]).update(n=5)),
        (
            lambda: enum.Enum("E", {"a": [2]}).a,
            lambda e: e.value[0],
            lambda e: e.value.insert(0, 5),
        ),
        (
            lambda: with_attribute(type("I", (int,), {})()),
            lambda i: i.n,
            lambda i: vars(i).update(n=5),
        ),
    ],
    ids=["method", "member", "key", "array", "enum", "number"],
)
def test_state_that_no_pattern_holds(make, read, change, is_global, place, monkeypatch):
    value = make()
    monkeypatch.setitem(globals(), "SCALE", value)
    forward = (lambda self, x: x * read(SCALE)) if is_global else lambda self, x: x * read(self.v)
    traced = fxhooks.symbolic_trace(build(place, forward, v=value)[0], example_args=X)
    change(value)
    assert torch.equal(traced(X), X * 5)


@may_fall_back
@pytest.mark.parametrize("forward", [lambda s, x: x * s.helper.n, lambda s, x: x * first_of.n])
def test_an_attribute_of_a_function(forward, monkeypatch):
    monkeypatch.setattr(first_of, "n", 2, raising=False)
    traced = fxhooks.symbolic_trace(module(forward, helper=first_of))
    first_of.n = 5
    assert torch.equal(traced(X), X * 5)


def test_a_module_that_is_imported_after_the_trace(monkeypatch):
    traced = fxhooks.symbolic_trace(module(lambda self, x: x * 5 if "extra" in sys.modules else x))
    monkeypatch.setitem(sys.modules, "extra", sys)
    assert torch.equal(traced(X), X * 5)


def test_an_ordered_dict_that_is_reordered_between_calls():
    gains = collections.OrderedDict(a=2, b=5)
    traced = fxhooks.symbolic_trace(
        module(lambda s, x: x * first_of(s.gains.values()), gains=gains)
    )
    assert torch.equal(traced(X), X * 2)
    gains.move_to_end("a")
    assert torch.equal(traced(X), X * 5)


@either_way
def test_a_mutable_default_of_a_helper(examples):
    def reads(x, gains=[2]):  # noqa: B006
        return x * gains[0]

    def counts(x, *, seen=[]):  # noqa: B006
        seen.append(1)
        return x * len(seen)

    model, _ = build("child", lambda self, x: counts(reads(x)))
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    assert [traced(X)[0, 0].item() for _ in range(2)] == [2, 4]
    reads.__defaults__[0][0] = 5
    assert traced(X)[0, 0] == 15


def test_an_object_as_a_default():
    def scale(x, settings=types.SimpleNamespace(n=2)):  # noqa: B008
        return x * settings.n

    traced = fxhooks.symbolic_trace(module(lambda self, x: scale(x)))
    scale.__defaults__[0].n = 5
    assert torch.equal(traced(X), X * 5)


def test_a_function_that_is_registered_after_the_trace():
    scale = functools.singledispatch(lambda x: x * 2)
    traced = fxhooks.symbolic_trace(module(lambda self, x: scale(x)), example_args=X)
    scale.register(torch.Tensor, lambda x: x * 5)
    assert torch.equal(traced(X), X * 5)


def count_on_itself(x):
    count_on_itself.calls += 1
    return x * count_on_itself.calls


def count_in_globals(x):
    globals()["SCALE"] += 1
    return x * SCALE


@places
@either_way
@may_fall_back
@pytest.mark.parametrize("count", [count_on_itself, count_in_globals])
def test_a_trace_counts_no_call(count, place, examples, monkeypatch):
    monkeypatch.setattr(count_on_itself, "calls", 0, raising=False)
    monkeypatch.setitem(globals(), "SCALE", 0)
    model, _ = build(place, lambda self, x: self.count(x), count=count)
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    assert [traced(X)[0, 0].item() for _ in range(2)] == [1, 2]


def test_a_web_of_containers_in_a_closure():
    web = [[] for _ in range(30)]
    for each in web:
        each += web
    model, _ = build("child", lambda self, x: x * len(web))
    assert torch.equal(fxhooks.symbolic_trace(model)(X), X * 30)


def test_a_closed_part_that_is_never_named_keeps_nothing_whole():
    config = types.SimpleNamespace(gain=2, local=threading.local(), backend=torch)
    model, _ = build("child", lambda s, x: s.config.backend.mul(x, s.config.gain), config=config)
    assert not leaves_of(fxhooks.symbolic_trace(model))


def test_an_object_that_a_config_held_twice():
    first = types.SimpleNamespace(gain=2)
    config = types.SimpleNamespace(first=first, second=first)
    model = module(lambda self, x: x * self.config.second.gain, config=config)
    traced = fxhooks.symbolic_trace(model)
    config.second = types.SimpleNamespace(gain=5)
    assert torch.equal(traced(X), X * 5)


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (set, lambda seen: seen.add(1)),
        (collections.deque, lambda seen: seen.append(1)),
        (lambda: np.zeros(1), lambda seen: seen.fill(1)),
    ],
    ids=["set", "deque", "array"],
)
def test_an_argument_in_c_gets_the_models_write(make, write):
    model, example, seen = module(lambda self, x, seen: (write(seen), x)[1]), make(), make()
    fxhooks.symbolic_trace(model, example_args=(X, example))(X, seen)
    assert (list(example), list(seen)) == (list(make()), [1])


@dataclasses.dataclass
class Batch:
    image: torch.Tensor
    names: object
    task: str = "double"


@pytest.mark.parametrize(
    "label",
    [
        lambda n: f"{n}.jpg",
        lambda n: [f"{i}.jpg" for i in range(n)],
        lambda n: (pathlib.Path(f"{n}.jpg"),),
        lambda n: np.arange(n),
        lambda n: [{"id": i, "source": None, "size": (i, i)} for i in range(n)],
    ],
    ids=["string", "list", "path", "array", "records"],
)
def test_a_label_that_is_never_read_needs_no_graph(label):
    inner = module(lambda self, batch: batch.image * (2 if batch.task == "double" else 3))
    model = nn.Sequential(inner)
    traced = fxhooks.symbolic_trace(model, example_args=(Batch(X, label(1)),))
    with never_runs(inner):
        assert torch.equal(traced(Batch(X, label(4))), X * 2)
    assert torch.equal(traced(Batch(X, label(2), "triple")), X * 3)
    assert not leaves_of(traced)


@places
@pytest.mark.parametrize(
    "read",
    [
        lambda batch: len(batch["name"]),
        lambda batch: len("".join(batch.values())),
        lambda batch: 2 if batch["name"] in "abc" else 3,
        lambda batch: len(pathlib.Path(batch["name"]).stem),
        lambda batch: {"ab": 2, "xyz": 3}[batch["name"]],
    ],
    ids=["len", "join", "in", "path", "key"],
)
def test_a_label_that_is_read_is_assumed(read, place):
    model, _ = build(place, lambda self, pair: pair[0] * read(pair[1]))
    traced = fxhooks.symbolic_trace(model, example_args=((X, {"name": "ab"}),))
    assert not leaves_of(traced)
    assert torch.equal(traced((X, {"name": "xyz"})), X * 3)
    assert graph_count(traced) > 1


@dataclasses.dataclass(eq=False)
class Tree:
    value: torch.Tensor
    parent: "Tree | None" = None
    child: "Tree | None" = None


@places
def test_an_argument_with_a_link_to_its_parent(place):
    def tree(x):
        root = Tree(x)
        root.child = Tree(x + 1, root)
        return root

    def forward(self, tree):
        return tree.value if tree.child is None else tree.child.value * tree.child.parent.value

    model, _ = build(place, forward)
    traced = fxhooks.symbolic_trace(model, example_args=(tree(X),))
    assert torch.equal(traced(tree(X * 2)), model(tree(X * 2)))
    assert torch.equal(traced(Tree(X)), X)


def test_an_argument_whose_parts_are_shared_many_times():
    nest = X
    for _ in range(40):
        nest = (nest, nest)
    traced = fxhooks.symbolic_trace(module(lambda self, nest: len(nest[0])), example_args=(nest,))
    assert traced(nest) == 2


# The classes of tensors


class Tagged(torch.Tensor):
    pass


def matched(x):
    match x:
        case Tagged():
            return True
    return False


def tagged(x):
    result = x.as_subclass(Tagged)
    result.tag = 1
    return result


QUESTIONS = {
    "isinstance": lambda x: isinstance(x, Tagged),
    "type": lambda x: type(x) is not torch.Tensor and type(x) is not nn.Parameter,
    "__class__": lambda x: x.__class__ is Tagged,
    "match": matched,
    "hasattr": lambda x: hasattr(x, "tag"),
    "getattr": lambda x: getattr(x, "tag", 0) == 1,
}


@places
@either_way
@pytest.mark.parametrize("subject", [lambda x: x, lambda x: x.T], ids=["input", "result"])
@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_question_about_a_tensors_class(ask, subject, place, examples):
    model, _ = build(place, lambda self, x: x * 2 if ask(subject(x)) else x)
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    for x in (X, tagged(X)):
        assert traced(x).tolist() == model(x).tolist()


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_the_only_graph_guards_what_it_has_guessed_of_a_class(ask):
    traced = fxhooks.symbolic_trace(module(lambda self, x: x * 2 if ask(x) else x), max_graphs=1)
    stripped = fxhooks.strip(traced)
    assert torch.equal(stripped(X), X)
    with pytest.raises(fxhooks.GuardError, match="(class|type|Tensor|hasattr)"):
        stripped(tagged(X))


@places
@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_question_about_a_weights_class(ask, place):
    model, owner = build(place, lambda self, x: x * 2 if ask(self.table) else x)
    owner.register_buffer("table", X.clone())
    traced = fxhooks.symbolic_trace(model, example_args=X)
    assert torch.equal(traced(X), X)
    owner.table = tagged(X)
    assert torch.equal(traced(X), X * 2)


def test_a_tensor_subclass_that_forward_makes_keeps_its_class_and_attributes():
    def forward(self, x):
        made = Tagged([1.0, 2.0])
        vars(made)["tag"] = 3
        return made

    result = fxhooks.symbolic_trace(module(forward))(X)
    assert (type(result), result.tag, result.tolist()) == (Tagged, 3, [1, 2])


@places
@pytest.mark.parametrize("view", [lambda x: x.expand(3, 4), lambda x: x[:, ::2], torch.Tensor.t])
def test_an_example_with_unusual_strides(view, place):
    x = view(X)
    model, _ = build(place, lambda self, x: x + x.stride(0) + (1 if x.is_contiguous() else 9))
    traced = fxhooks.symbolic_trace(model, example_args=x, max_graphs=1)
    assert torch.equal(traced(x), model(x))


# Compiled code, and tables of a library


def scaled(x):
    return x * SCALE


@pytest.mark.parametrize("change", ["function", "forward", "ties"])
def test_compiled_code_follows_a_later_change(change, monkeypatch):
    def forward(self, x):
        return scaled(x) + len(list(self.parameters()))

    weights = {name: nn.Parameter(torch.ones(1)) for name in "ab"}
    model, owner = build("child", forward, **weights)
    torch.compiler.reset()
    compiled = torch.compile(fxhooks.symbolic_trace(model, example_args=X), backend="eager")
    before = compiled(X)
    if change == "function":
        monkeypatch.setitem(globals(), "scaled", lambda x: x * 7)
    elif change == "forward":
        type(owner).forward = lambda self, x: x * 7
    else:
        owner.b = owner.a
    assert torch.equal(compiled(X), model(X))
    assert not torch.equal(before, model(X))


@pytest.mark.parametrize("child", [Block, lambda: nn.Linear(4, 4)], ids=["block", "layer"])
def test_a_child_that_is_compiled_after_the_trace(child):
    model, runs = nn.Sequential(child()), []
    traced = fxhooks.symbolic_trace(model, example_args=X)
    traced(X)
    torch.compiler.reset()
    model[0].compile(backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    model(X)
    in_eager = len(runs)
    traced(X)
    assert len(runs) == 2 * in_eager


def test_a_registry_that_gains_a_key_which_was_looked_for():
    library = {"__name__": "library"}
    source = "TABLE = {'relu': abs}\ndef apply(x): return TABLE.get('own', lambda x: x)(x)"
    exec(compile(source, "/site-packages/library.py", "exec"), library)
    traced = fxhooks.symbolic_trace(module(lambda self, x: library["apply"](x)), example_args=X)
    library["TABLE"][str(Block)] = abs
    assert torch.equal(traced(X), X)
    assert graph_count(traced) == 1
    library["TABLE"]["own"] = torch.neg
    assert torch.equal(traced(X), -X)


@pytest.mark.parametrize("owner", ["module", "class", "instance"])
def test_an_attribute_that_was_looked_for_in_vain(owner):
    settings = types.ModuleType("settings") if owner == "module" else type("Settings", (), {})
    subject = settings() if owner == "instance" else settings
    traced = fxhooks.symbolic_trace(module(lambda self, x: x * getattr(subject, "gain", 1)))
    settings.gain = 5
    assert torch.equal(traced(X), X * 5)


def test_a_global_that_eval_reads(monkeypatch):
    traced = fxhooks.symbolic_trace(module(lambda self, x: eval("x * SCALE")))
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert torch.equal(traced(X), X * 5)


# Containers that others keep


@places
@pytest.mark.parametrize("keeper", ["hook", "leaf"])
@pytest.mark.parametrize(
    "change", [list.append, lambda kept, y: kept.__setitem__(0, y)], ids=["append", "replace"]
)
def test_a_list_that_is_kept_and_changed_during_a_later_call(change, keeper, place):
    def forward(self, x):
        skips = [x]
        y = self.first(x, skips)
        skips.append(y)
        return self.second(y) + torch.cat(skips).cumsum(0)

    kept, first, second = [], module(lambda self, x, skips: x * 2), nn.Tanh()
    if keeper == "leaf":
        first = module(lambda self, x, skips: (kept.append(skips), x * 2)[1])
        second = module(lambda self, x: (kept and change(kept[-1], x.tanh()), x)[1])
    model, _ = build(place, forward, first=first, second=second)
    leaves = [type(first), type(second)] if keeper == "leaf" else []
    traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules=leaves)
    if keeper == "hook":
        first.register_forward_pre_hook(lambda _, args: kept.append(args[1]))
        second.register_forward_hook(lambda _, args, output: change(kept[-1], output))
    assert_same(traced, model, X)


# Handlers


def restores_grad_mode(self, x):
    torch.set_grad_enabled(False)
    try:
        return self.fc(x)
    finally:
        torch.set_grad_enabled(True)


def restores_grad_mode_before_raising(self, x):
    torch.set_grad_enabled(False)
    try:
        y = self.fc(x)
    except RuntimeError:
        torch.set_grad_enabled(True)
        raise
    torch.set_grad_enabled(True)
    return y


def restores_a_buffer(self, x):
    self.depth.add_(1)
    try:
        return self.fc(x)
    finally:
        self.depth.sub_(1)


def restores_an_attribute(self, x):
    before, self.depth = self.depth, torch.ones(())
    try:
        return self.fc(x)
    finally:
        self.depth = before


def restores_the_default_dtype(self, x):
    torch.set_default_dtype(torch.float64)
    try:
        return self.fc(x)
    finally:
        torch.set_default_dtype(torch.float32)


@places
@either_way
@may_fall_back
@pytest.mark.parametrize(
    "forward",
    [
        restores_grad_mode,
        restores_grad_mode_before_raising,
        restores_a_buffer,
        restores_an_attribute,
        restores_the_default_dtype,
    ],
)
def test_what_a_handler_restores_is_restored_after_an_error(forward, place, examples):
    model, owner = build(place, forward, fc=nn.Linear(4, 4), depth=torch.zeros(()))
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    assert_same(traced, model, X)
    with pytest.raises(RuntimeError, match="shapes"):
        traced(X[:, :2])
    assert torch.is_grad_enabled()
    assert (owner.depth.item(), torch.get_default_dtype()) == (0, torch.float32)


def test_a_root_that_recovers_runs_its_own_forward():
    def forward(self, x):
        try:
            return x.view(2, 2)
        except RuntimeError:
            return x

    traced = fxhooks.symbolic_trace(module(forward), example_args=X)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="catches the errors"):
        assert traced(X).shape == (2, 2)
        assert traced(X[:, :3]).shape == (1, 3)


# The rest


def test_a_function_with_an_unknown_opcode_is_kept_whole(monkeypatch):
    def negated(x):
        return -x

    def newer_python(code, instructions=dis.get_instructions):
        for each in instructions(code):
            yield each._replace(opname="NEGATE") if each.opname == "UNARY_NEGATIVE" else each

    model = nn.Sequential(module(lambda self, x: negated(x) + 1))
    monkeypatch.setattr(dis, "get_instructions", newer_python)
    traced = fxhooks.symbolic_trace(model, example_args=X)
    (reason,) = fxhooks.explain(traced).functions.values()
    assert "NEGATE" in reason
    assert torch.equal(traced(X), 1 - X)


def test_a_closure_with_a_variable_that_has_no_value():
    def forward(self, x, is_exact=True):
        if not is_exact:
            noise = torch.randn_like(x)
        return self.solver(lambda y: y * 2 if is_exact else y * noise, x)

    model, _ = build("child", forward, solver=module(lambda self, function, x: function(x)))
    traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules="0.solver")
    assert list(leaves_of(traced)) == ["0.solver"]
    assert torch.equal(traced(X), X * 2)


@either_way
@pytest.mark.parametrize("block", [Block, lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU())])
def test_a_guard_misses_after_a_layer_has_become_a_block(block, examples):
    def forward(self, x):
        y = self.fc(x)
        return y.mean(1) if x.dim() == 3 else y

    model = module(forward, fc=nn.Linear(4, 4))
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    traced(X)
    model.fc = block()
    assert_same(traced, model, X[None])


def test_a_root_whose_forward_is_an_object_that_wraps_the_function():
    class Wrapper:
        def __init__(self, owner):
            self.owner, self.__wrapped__ = weakref.ref(owner), type(owner).forward

        def __call__(self, *args, **kwargs):
            return self.__wrapped__(self.owner(), *args, **kwargs)

    model = nn.Sequential(Block())
    model.forward = Wrapper(model)
    assert_same(fxhooks.symbolic_trace(model, example_args=X), model, X)


def test_a_copy_needs_no_graph_for_its_own_generator():
    model = nn.Sequential(Noisy())
    traced = fxhooks.symbolic_trace(model, example_args=X, max_graphs=1)
    for twin in (copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        with never_runs(model[0]):
            result = twin(X)
        assert torch.equal(result, copy.deepcopy(model)(X))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.rand(4, generator=self.generator)
