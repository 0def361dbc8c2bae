"""Time fxhooks against eager PyTorch, stock FX, torchvision and torchdistill.

    python benchmarks/run.py [--seconds S] [--models NAME ...] [TABLE ...]

Prints Markdown tables. Each figure is a ratio of times within one interleaved round: the median
over rounds, then the quartiles. A dash means that the peer cannot do that job on that model.
"""

import argparse
import contextlib
import copy
import functools
import warnings

import torch
from measuring import interleave, keep_freed_memory, milliseconds, peak_bytes, ratio
from models import MODELS, Collector, gates
from torch import fx
from torchdistill.core.forward_hook import ForwardHookManager
from torchvision.models import feature_extraction

import fxhooks


def attempt(make, *args, **kwargs):
    with contextlib.suppress(Exception):
        return make(*args, **kwargs)


def versions(model, x):
    """The model and its traces. They share weights, so memory layout favours none."""
    traces = {
        "eager": model,
        "stock": attempt(fx.symbolic_trace, model),
        "fxhooks": fxhooks.symbolic_trace(model, example_args=x),
    }
    return {name: each for name, each in traces.items() if each is not None}


def calls(nets, run, *args):
    return {name: functools.partial(run, net, *args) for name, net in nets.items()}


def infer(net, x):
    with torch.no_grad():
        return net(x)


def train(net, x):
    out = net(x)
    getattr(out, "logits", out).mean().backward()
    net.zero_grad()


def against_eager_and_stock(times):
    return {
        "eager, ms": milliseconds(times, "eager"),
        "stock FX / eager": ratio(times, "stock", "eager"),
        "fxhooks / eager": ratio(times, "fxhooks", "eager"),
        "fxhooks / stock FX": ratio(times, "fxhooks", "stock"),
    }


def inference(model, x, path, seconds):
    nets = versions(model.eval(), x)
    for label, hooked in (
        ("none", []),
        ("one", [model.get_submodule(path)]),
        ("all", model.modules()),
    ):
        with contextlib.ExitStack() as stack:
            for module in hooked:
                stack.enter_context(module.register_forward_hook(lambda *_: None))
            yield {
                "hooks": label,
                **against_eager_and_stock(interleave(calls(nets, infer, x), seconds)),
            }
        nets.pop("stock", None)  # it would not fire the hooks


def training(model, x, path, seconds):
    steps = calls(versions(model.train(), x), train, x)
    yield against_eager_and_stock(interleave(steps, seconds, min_rounds=5))


def features(model, x, path, seconds):
    model.eval()
    extractors = {
        "torchvision": attempt(feature_extraction.create_feature_extractor, model, [path]),
        "fxhooks": fxhooks.create_feature_extractor(model, [path], example_args=x),
    }
    contenders = calls({k: v for k, v in extractors.items() if v is not None}, infer, x)

    def record(net, manager):
        infer(net, x)
        assert manager.pop_io_dict()[path]

    for name, manager in (
        ("torchdistill", ForwardHookManager("cpu")),
        ("manager", fxhooks.ForwardHookManager("cpu")),
    ):
        # Hooks of its own, on the same weights.
        net = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        net = fxhooks.symbolic_trace(net, example_args=x) if name == "manager" else net
        manager.add_hook(net, path)
        contenders[name] = functools.partial(record, net, manager)
    times = interleave(contenders, seconds)
    yield {
        "extractor / torchvision's": ratio(times, "fxhooks", "torchvision"),
        "manager on a trace / torchdistill's on eager": ratio(times, "manager", "torchdistill"),
    }


def memory(model, x, path, seconds):
    row = {}
    for label, run in (("inference", infer), ("training", train)):
        runs = calls(versions(model.train(run is train), x), run, x)
        eager, traced = peak_bytes(runs["eager"]), peak_bytes(runs["fxhooks"])
        row[f"{label}: eager, KiB"] = f"{eager / 1024:,.1f}"
        row[f"{label}: fxhooks / eager"] = f"{traced / eager:.3f}"
    trace = functools.partial(fxhooks.symbolic_trace, model.eval(), example_args=x)
    row["trace / inference"] = f"{peak_bytes(trace) / peak_bytes(lambda: infer(model, x)):.2f}"
    yield row


def tracing(model, x, path, seconds):
    contenders = {
        "stock": lambda: fx.symbolic_trace(model),
        "blind": lambda: fxhooks.symbolic_trace(model),
        "examples": lambda: fxhooks.symbolic_trace(model, example_args=x),
    }
    model.eval()
    able = {name: run for name, run in contenders.items() if attempt(run) is not None}
    times = interleave(able, seconds, min_rounds=5, warm_ups=1)
    yield {
        "stock FX, ms": milliseconds(times, "stock"),
        "fxhooks, ms": milliseconds(times, "blind"),
        "fxhooks / stock FX": ratio(times, "blind", "stock"),
        "with examples, ms": milliseconds(times, "examples"),
    }


def scaling(seconds):
    for label, make, size in (
        ("blocks that become leaves", gates, 100),
        ("blocks that append to one list", Collector, 20),
    ):
        models = {"few": make(size), "many": make(10 * size)}
        times = interleave(calls(models, fxhooks.symbolic_trace), seconds, 3, warm_ups=1)
        yield {
            "model": f"{size} {label}",
            "trace, ms": milliseconds(times, "few"),
            "10 times the blocks / that": ratio(times, "many", "few"),
        }


PER_MODEL = {each.__name__: each for each in (inference, training, features, memory, tracing)}


def rows_of(table, models, seconds):
    if table == "scaling":
        yield from scaling(seconds)
        return
    usual = MODELS if table in ("inference", "memory") else ("tiny-48", "resnet50")
    for name in models or usual:
        torch.manual_seed(0)
        make, path = MODELS[name]
        for row in PER_MODEL[table](*make(), path, seconds):
            yield {"model": name, **row}


def main():
    tables = [*PER_MODEL, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, help="by default, those that are quick"
    )
    parser.add_argument("--seconds", type=float, default=2, help="for each row, at least")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no such table: {', '.join(unknown)}")
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fxhooks.EagerFallbackWarning)
    for table in options.tables or tables:
        print(f"\n### {table.capitalize()}\n")
        for index, row in enumerate(rows_of(table, options.models, options.seconds)):
            if index == 0:
                print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
            print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
