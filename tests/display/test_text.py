"""print(traced), print_readable and explain describe the graphs that serve, briefly."""

import torch
from torch import nn

import fxhooks


class Block(nn.Module):
    """Its paths are also the names that torchvision gives to other values."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2, self.relu = nn.LayerNorm(4), nn.LayerNorm(2), nn.ReLU()

    def forward(self, x):
        x = torch.relu(self.ln_1(x))
        return self.relu(self.ln_2(x.reshape(x.size(0) * 2, 2)))


class Pads(nn.Module):
    def forward(self, x):
        return x.repeat(2, 1) if x.shape[0] < 4 else x


class Signs(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_print_gives_the_modules_and_a_line_for_each_graph():
    model = nn.Sequential(Pads(), nn.Tanh())
    traced = fxhooks.symbolic_trace(model, example_args=torch.ones(2, 4))
    traced(torch.ones(5, 4))
    *modules, first, second = str(traced).splitlines()
    assert modules == str(model).splitlines()
    assert first == "Graph 1 (2 operations, 1 guard): the first trace"
    assert second.startswith("Graph 2 (1 operation, 1 guard): ") and "x.shape[0] < 4" in second


def test_each_line_of_print_readable_has_a_name_that_hooks_take(capsys):
    x = torch.randn(3, 4)
    traced = fxhooks.symbolic_trace(nn.Sequential(Block()), example_args=x)
    text = traced.print_readable()
    assert capsys.readouterr().out == text + "\n"
    lines = text.splitlines()[4:]
    assert len(lines) == 5 and lines[0].endswith(": x = torch.relu(self.ln_1(x))")
    for line, shape in zip(lines, [[3, 4]] * 2 + [[6, 2]] * 3, strict=True):
        name = line.split()[0]
        assert str(shape) in line
        assert list(fxhooks.capture(traced, name)(x)[1][name]["output"].shape) == shape


def test_explain_gives_alike_leaves_one_line_and_counts_the_rest():
    traced = fxhooks.symbolic_trace(nn.Sequential(*(Signs() for _ in range(30))))
    found = fxhooks.explain(traced)
    title, leaves, _, counts, _ = str(found).splitlines()
    assert title == "Leaves (30)" and leaves == f"  0 and 29 more: {found.leaves['0']}"
    assert counts == f"Assumptions ({len(found.assumptions)}) and guards (0)"


def test_a_graph_that_the_first_call_has_replaced_is_no_longer_described(tmp_path):
    traced, x = fxhooks.symbolic_trace(nn.Sequential(Pads())), torch.ones(2, 4)
    assert list(fxhooks.explain(traced).leaves) == ["0"]
    assert [row.name for row in fxhooks.summary(traced, x).rows] == ["", "0", "0.repeat"]
    found = fxhooks.explain(traced)
    assert not found.leaves and len(found.guards) == len(found.graphs) == 1
    assert "0.repeat" in traced.print_readable(print_output=False)
    assert "repeat" in fxhooks.draw(traced, tmp_path / "model.dot").read_text()
