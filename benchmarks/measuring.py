"""Interleaved timing, peak memory, and the plain hooks that recording is measured against."""

import contextlib
import ctypes
import functools
import gc
import itertools
import statistics
import time

import torch


def keep_freed_memory():
    """Stop glibc from handing memory back, which adds page faults to whoever runs next."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def interleave(contenders, seconds, min_rounds=9, warm_ups=2):
    """The time of each contender in each round. The order turns, so none is always first."""
    names = list(contenders)
    started = time.perf_counter()
    for name in names * warm_ups:
        contenders[name]()
    # Short calls are repeated, to give samples of some milliseconds.
    repeats = max(1, int(0.004 * warm_ups * len(names) / (time.perf_counter() - started)))
    times = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    gc.collect()
    for index in itertools.count():
        if index >= min_rounds and time.perf_counter() > deadline:
            return times
        turn = index % len(names)
        for name in names[turn:] + names[:turn]:
            run, started = contenders[name], time.perf_counter()
            for _ in range(repeats):
                run()
            times[name].append((time.perf_counter() - started) / repeats)


def ratio(times, name, peer):
    """The median of the ratios within each round, with its quartiles."""
    if name not in times or peer not in times:
        return "-"
    ratios = [a / b for a, b in zip(times[name], times[peer], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def milliseconds(times, name):
    return f"{statistics.median(times[name]) * 1000:.1f}" if name in times else "-"


def plain_hooks(model, paths, x):
    """The least that records inputs and outputs. It copies nothing, so later writes reach them."""
    seen = {}

    def record(path, module, args, output):
        seen[path] = args[0], output

    with contextlib.ExitStack() as hooks:
        for path in paths:
            hook = functools.partial(record, path)
            hooks.push(model.get_submodule(path).register_forward_hook(hook))
        return model(x), seen


def peak_bytes(run):
    """The most tensor memory that one call holds at once, from the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.nbytes()]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))
