"""draw shows modules as boxes, and the flow of data with the shims folded away."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn

import fxhooks
from fxhooks.display import picture
from fxhooks.display.diagram import Diagram, Part


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, a, *, b):
        return self.fc(a), b.tanh()


class Passes(nn.Module):
    def forward(self, x):
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()
        self.tail = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())

    def forward(self, x, y):
        first, second = self.pair(x, b=y)
        return self.tail(first) * second


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def diagram_of(gm, depth=None, **options):
    return Diagram(gm, gm.graph, depth, **options)


def labels(gm, path, **options):
    text = fxhooks.draw(gm, path / "model.dot", **options).read_text()
    return re.findall(r'label="(.*?)"', text)


def tree(parts):
    return [(part.name, tree(part.parts)) if part.parts else part.name for part in parts]


def edges(diagram):
    return {f"{source.name}>{target.name}" for source, target in diagram.edges}


@pytest.fixture
def needs_graphviz():
    if shutil.which("dot") is None:
        pytest.skip("Graphviz's dot is not installed")


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda model: fxhooks.symbolic_trace(model)])
def test_modules_are_nested_boxes_and_each_value_has_its_own_edge(trace):
    diagram = diagram_of(trace(Net()))
    tail = ("tail", [("tail.0", ["tail.0.0"]), "tail.1"])
    assert tree(diagram.parts) == [
        *["x", "y"],
        ("", [("pair", ["pair.fc", "pair.tanh"]), tail, "mul"]),
        "output",
    ]
    assert edges(diagram) == {
        *["x>pair.fc", "y>pair.tanh", "pair.fc>tail.0.0", "tail.0.0>tail.1"],
        *["tail.1>mul", "pair.tanh>mul", "mul>output"],
    }


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda model: fxhooks.symbolic_trace(model)])
def test_depth_collapses_modules(trace):
    gm = trace(Net())
    gm.get_submodule("tail.0.0").register_forward_hook(print)
    diagram = diagram_of(gm, 1)
    assert tree(diagram.parts) == ["x", "y", ("", ["pair", "tail", "mul"]), "output"]
    assert edges(diagram) == {"x>pair", "y>pair", "pair>tail", "pair>mul", "tail>mul", "mul>output"}
    assert [part.hooks for part in diagram.parts[2].parts] == [[], ["hooks inside"], []]
    assert edges(diagram_of(gm, 0)) == {"x>", "y>", ">output"}


def test_a_module_that_only_returns_its_input_is_still_shown():
    diagram = diagram_of(fxhooks.symbolic_trace(nn.Sequential(Passes(), nn.ReLU())))
    assert edges(diagram) == {"input>0", "0>1", "1>output"}


def absolute(x):
    return x if x.sum() > 0 else -x


def test_a_function_that_is_kept_whole_has_its_reason():
    class Pools(nn.Module):
        def pool(self, x):
            return x if x.mean() > 0 else -x

        def forward(self, x):
            return self.pool(absolute(x)).relu()

    gm = fxhooks.symbolic_trace(nn.Sequential(Pools()))
    function, method, plain = diagram_of(gm).parts[1].parts[0].parts
    assert "x.sum()" in function.leaf_reason and "x.mean()" in method.leaf_reason
    assert not plain.leaf_reason


def test_a_layer_has_the_name_that_hooks_take():
    model, shared = nn.Sequential(), nn.ReLU()
    model.ln_1, model.ln_2, model.act, model.again = nn.Tanh(), nn.Tanh(), shared, shared
    root = diagram_of(fxhooks.symbolic_trace(model)).parts[1]
    assert tree(root.parts) == ["ln_1", "ln_2", "act", "act_1"]


def test_hooks_and_leaves_are_marked(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.ReLU()), Branches(), nn.Tanh())
    gm = fxhooks.symbolic_trace(model, example_args=(torch.ones(2),))
    model[0].register_forward_hook(print)
    fxhooks.register_node_pre_hook(gm, "0", print)
    fxhooks.register_node_hook(gm, "2", print)
    assert labels(gm, tmp_path) == [
        "input  [2]",
        "Sequential",
        r"0\nSequential\nforward hook\nnode hook",
        "0: ReLU  [2]",
        r"1: Branches  [2]\nleaf",
        r"2: Tanh  [2]\nnode hook",
        "output",
    ]


class Folds(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x.reshape(x.size(0) * 2, x.shape[1] // 2).to(self.unused.dtype)


@pytest.mark.parametrize("trace", [fx.symbolic_trace, fxhooks.symbolic_trace])
def test_one_part_with_the_shapes_of_a_call_and_no_arithmetic_on_sizes(trace, tmp_path):
    gm = trace(nn.Sequential(nn.Linear(4, 6), Folds(), nn.Tanh()))
    assert labels(gm, tmp_path, where="1", args=torch.ones(5, 4)) == [
        *["0  [5, 6]", r"1\nFolds", "reshape  [10, 3]", "to  [10, 3]", "output"]
    ]
    assert labels(gm, tmp_path, where="0", kwargs={"input": torch.ones(4, 4)})[0] == "input  [4, 4]"


def test_where_takes_a_container_and_depth_counts_from_it():
    gm = fxhooks.symbolic_trace(Net())
    diagram = diagram_of(gm, 1, paths={"tail"})
    assert tree(diagram.parts) == ["pair.fc", ("tail", ["tail.0", "tail.1"]), "output"]
    assert edges(diagram) == {"pair.fc>tail.0", "tail.0>tail.1", "tail.1>output"}


def test_the_graph_that_serves_the_call_is_drawn(tmp_path):
    gm = fxhooks.symbolic_trace(Branches(), example_args=torch.ones(2))
    assert "neg  [3]" in labels(gm, tmp_path, args=-torch.ones(3))
    assert "neg" not in str(labels(gm, tmp_path, args=torch.ones(3)))


@pytest.mark.parametrize(
    "name", ['say "hi"', "<b>bold</b>", "a&amp;b", "back\\N\\", "{a|b}", "é", "a--b"]
)
def test_names_stay_text(needs_graphviz, tmp_path, name):
    model = nn.Sequential()
    model.add_module(name, type(name, (nn.Sequential,), {})(nn.ReLU()))
    picture = fxhooks.draw(fxhooks.symbolic_trace(model), tmp_path / "model.svg")
    texts = [each.text for each in ElementTree.parse(picture).iterfind(".//{*}text")]
    assert texts.count(name) == 2 and "0: ReLU" in texts


@pytest.mark.parametrize(
    "reason", [r"C:\Users\Nina\new\Graphs\\x", 'a "b" &amp; \\', "\\&é" * 9000]
)
def test_a_tooltip_shows_the_reason_as_it_is(needs_graphviz, tmp_path, reason):
    leaf = Part("module", "child", leaf_reason=reason)
    source = "\n".join(picture._dot_lines([leaf], []))
    svg = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True)
    link = ElementTree.fromstring(svg.stdout).find(".//{*}a")
    shown = link.get("{http://www.w3.org/1999/xlink}title")
    assert shown == (reason if len(reason) < 1500 else reason[:1500] + "...")


def test_png(needs_graphviz, tmp_path):
    fxhooks.draw(fxhooks.symbolic_trace(Net()), str(tmp_path / "model.PNG"))
    assert [each.read_bytes()[:4] for each in tmp_path.iterdir()] == [b"\x89PNG"]


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    resource = pytest.importorskip("resource")
    gm, file, link = fx.symbolic_trace(Net()), tmp_path / "file.dot", tmp_path / "link.dot"
    file.write_text("earlier"), file.chmod(0o640), link.symlink_to(file)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fxhooks.draw(gm, link)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_text() == "earlier" and set(tmp_path.iterdir()) == {file, link}
    fxhooks.draw(gm, link)
    assert file.read_text().startswith("digraph") and file.stat().st_mode & 0o777 == 0o640


def test_bad_arguments_and_missing_tools_say_what_to_do(tmp_path, monkeypatch):
    gm = fx.symbolic_trace(Net())
    with pytest.raises(TypeError, match="Trace the model first"):
        fxhooks.draw(Net(), tmp_path / "model.dot")
    with pytest.raises(ValueError, match=r"must end in \.svg, \.png or \.dot"):
        fxhooks.draw(gm, tmp_path / "model.txt")
    with pytest.raises(TypeError, match="path must be a str or a Path, not a NoneType"):
        fxhooks.draw(gm, None)
    with pytest.raises(ValueError, match="selects nothing that the graph itself calls"):
        fxhooks.draw(gm, tmp_path / "model.dot", where=nn.Conv2d)
    with pytest.raises(ValueError, match="depth must be"):
        fxhooks.draw(gm, tmp_path / "model.dot", depth=-1)
    with pytest.raises(FileNotFoundError, match="Create the directory .*missing first"):
        fxhooks.draw(gm, tmp_path / "missing" / "model.dot")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(fxhooks.FxHooksError, match="dot, which is not on PATH"):
        fxhooks.draw(gm, tmp_path / "model.svg")
    assert not list(tmp_path.iterdir())
