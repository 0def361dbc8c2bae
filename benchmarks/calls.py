"""Time calls that need several graphs, `generate`, and node hooks that come and go.

    python benchmarks/calls.py [--seconds S]

Each figure is a ratio of times within one interleaved round: the median, then the quartiles.
"""

import argparse
import functools
import itertools
import warnings

import torch
from measuring import interleave, keep_freed_memory, ratio
from models import tiny, tiny_llama
from torch import nn

import fxhooks

WAYS = 8


class Manifold(nn.Module):
    """48 tiny blocks, with eight paths each by an argument, an attribute and a size."""

    def __init__(self):
        super().__init__()
        self.body, self.setting = tiny(48)[0], "0"

    def forward(self, x, way="0"):
        rows = next(count for count in range(1, WAYS + 1) if len(x) == count)
        return self.body(x[:1]) * (int(way) + int(self.setting) + rows)


def eight_graphs(seconds):
    model = Manifold().eval()
    inputs = [torch.randn(rows + 1, 16) for rows in range(WAYS)]

    def by_argument(net, index):
        net(inputs[0], str(index))

    def by_attribute(net, index):
        model.setting = str(index)
        net(inputs[0])

    def by_guard(net, index):
        net(inputs[index])

    for call in (by_argument, by_attribute, by_guard):
        model.setting = "0"
        one, eight = (fxhooks.symbolic_trace(model, example_args=inputs[0]) for _ in range(2))
        for index in range(WAYS):
            call(eight, index)
        assert len(fxhooks.explain(eight).graphs) == WAYS
        turns = itertools.cycle(range(WAYS))
        contenders = {index: functools.partial(call, eight, index) for index in (0, 1, WAYS - 1)}
        contenders["turns"] = lambda call=call, eight=eight, turns=turns: call(eight, next(turns))
        times = interleave({"one": functools.partial(call, one, 0), **contenders}, seconds)
        labels = ("the first", "the second", "the last", "each in turn")
        for label, key in zip(labels, contenders, strict=True):
            job = f"8 graphs {call.__name__.replace('_', ' ')}: {label}"
            yield job, "a module with one graph", ratio(times, key, "one")


def llama(seconds):
    model, ids = tiny_llama(eos_token_id=None), torch.randint(256, (1, 8))
    traced, push = fxhooks.symbolic_trace(model, example_args=ids), torch.randn(64)
    layers = itertools.cycle(range(12))

    def steer(_, args, output):
        return output + push

    def with_module_hook(job):
        with model.model.layers[next(layers)].register_forward_hook(steer):
            job(model)

    def with_node_hook(job):
        with fxhooks.register_node_hook(traced, f"model.layers.{next(layers)}.add_1", steer):
            job(traced)

    jobs = {
        "`generate` 16 tokens with a node hook": lambda net: net.generate(ids, max_new_tokens=16),
        "Add a node hook, call, remove it": lambda net: net(ids),
    }
    for label, job in jobs.items():
        contenders = {
            "eager": functools.partial(with_module_hook, job),
            "traced": functools.partial(with_node_hook, job),
        }
        yield (
            label,
            "a module hook in eager",
            ratio(interleave(contenders, seconds), "traced", "eager"),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6, help="for each group of rows")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    warnings.simplefilter("error", fxhooks.EagerFallbackWarning)
    print("| Job | Against | Ratio |\n|---|---|---|")
    with torch.no_grad():
        for row in itertools.chain(llama(seconds), eight_graphs(seconds)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
