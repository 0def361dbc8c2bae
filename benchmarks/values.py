"""Time three jobs on the values of a tiny 12-layer Llama, beside plain hooks, nnsight and export.

    python benchmarks/values.py [--seconds S]

Prints a Markdown table. Each figure is a ratio of times within one interleaved round: the median
over rounds, then the quartiles. nnsight is left out if it is not installed.
"""

import argparse
import contextlib
import copy
import functools
import time

import torch
from measuring import interleave, keep_freed_memory, milliseconds, ratio
from models import tiny_llama

import fxhooks

LAYERS = 12


def patch(value):
    return value.flip(1)


def hook(where, args, output):
    return patch(output)


def with_plain_hook(model, ids, layer):
    with model.model.layers[layer].register_forward_hook(hook):
        return model(ids).logits


def with_node_hook(traced, ids, layer):
    with fxhooks.register_node_hook(traced, f"model.layers.{layer}.add_1", hook):
        return traced(ids).logits


def with_nnsight(wrapped, ids, layer):
    with wrapped.trace(ids):
        block = wrapped.model.layers[layer]
        block.output = patch(block.output)
        logits = wrapped.lm_head.output.save()
    return logits


def each_layer(run):
    return [run(layer) for layer in range(LAYERS)]


def resume(cached, layer):
    tail, (value, *rest) = cached[layer]
    return tail(patch(value), *rest).logits


def cache(traced, ids):
    pairs = [fxhooks.split(traced, f"model.layers.{layer}") for layer in range(LAYERS)]
    return [(tail, head(ids)) for head, tail in pairs]


def trace_and_call(model, ids):
    return fxhooks.symbolic_trace(model, example_args=(ids,))(ids).logits


def export_and_call(model, ids):
    return torch.export.export(model, (ids,)).module()(ids).logits


def report(job, contenders, seconds):
    """Check that all give what the first one gives, and time them against it."""
    peer = next(iter(contenders))
    results = [run() for run in contenders.values()]
    torch.testing.assert_close(results, results[:1] * len(results))
    times = interleave(contenders, seconds, min_rounds=5, warm_ups=0)
    for name in contenders:
        print(f"| {job} | {name} | {milliseconds(times, name)} | {ratio(times, name, peer)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    keep_freed_memory()
    model, ids = tiny_llama(use_cache=False), torch.randint(256, (1, 16))
    traced = fxhooks.symbolic_trace(model, example_args=(ids,))
    hooked = {
        "plain hook": functools.partial(with_plain_hook, model, ids),
        "node hook": functools.partial(with_node_hook, traced, ids),
    }
    with contextlib.suppress(ImportError):
        from nnsight import NNsight

        # On a model of its own, since nnsight changes the one that it wraps.
        hooked["nnsight"] = functools.partial(with_nnsight, NNsight(copy.deepcopy(model)), ids)

    print("| job | with | ms | / the job's first row |\n|---|---|---|---|")
    once = {name: functools.partial(run, LAYERS // 2) for name, run in hooked.items()}
    report("add a hook, call, remove it", once, seconds)
    # The stages are made, and the activations cached, once for all patches.
    started = time.perf_counter()
    hooked["split"] = functools.partial(resume, cache(traced, ids))
    set_up = time.perf_counter() - started
    sweeps = {name: functools.partial(each_layer, run) for name, run in hooked.items()}
    report("patch each layer in turn", sweeps, seconds)
    tracers = {"torch.export": export_and_call, "symbolic_trace": trace_and_call}
    first_calls = {name: functools.partial(run, model, ids) for name, run in tracers.items()}
    report("trace and call once", first_calls, seconds)
    print(f"\nSplitting at each layer and caching its output takes {set_up:.1f} s.")


if __name__ == "__main__":
    main()
