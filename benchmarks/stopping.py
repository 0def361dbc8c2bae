"""Time capture with stop=True at a quarter of the depth of a tiny 12-layer Llama.

    python benchmarks/stopping.py [--seconds S]

Prints a Markdown table. Each figure is a ratio of times within one interleaved round: the median
over rounds, then the quartiles.
"""

import argparse
import contextlib
import functools

import torch
from measuring import interleave, keep_freed_memory, milliseconds, ratio
from models import tiny_llama

import fxhooks

LAYER = "model.layers.2"  # the third of twelve


class Seen(Exception):
    pass


def with_plain_hook(model, ids):
    def stop(module, args, output):
        raise Seen(output.clone())

    with model.get_submodule(LAYER).register_forward_hook(stop), contextlib.suppress(Seen):
        model(ids)


def with_nnsight(wrapped, ids):
    with wrapped.trace(ids) as tracer:
        wrapped.model.layers[2].output.save()
        tracer.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    keep_freed_memory()
    model, ids = tiny_llama(use_cache=False), torch.randint(256, (1, 16))
    traced = fxhooks.symbolic_trace(model, example_args=ids)
    jobs = {
        "eager forward pass": model,
        "plain hook that raises": functools.partial(with_plain_hook, model),
        "capture, eager model": fxhooks.capture(model, LAYER, stop=True),
        "capture, traced module": fxhooks.capture(traced, LAYER, stop=True),
        "capture, a node": fxhooks.capture(traced, f"{LAYER}.add_1", stop=True),
    }
    with contextlib.suppress(ImportError):
        from nnsight import NNsight

        # On a model of its own, since nnsight leaves hooks on the one that it wraps.
        jobs["nnsight"] = functools.partial(with_nnsight, NNsight(tiny_llama(use_cache=False)))
    times = interleave({name: functools.partial(job, ids) for name, job in jobs.items()}, seconds)
    print("| job | ms | / eager forward pass |\n|---|---|---|")
    for name in jobs:
        print(
            f"| {name} | {milliseconds(times, name)} | {ratio(times, name, 'eager forward pass')} |"
        )


if __name__ == "__main__":
    main()
