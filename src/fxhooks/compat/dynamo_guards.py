"""A guard of our own on the code that Dynamo is compiling."""

from collections.abc import Callable
from typing import Any

from torch._guards import TracingContext


def compile_again_unless(holds: Callable[[], bool]) -> None:
    """Have ``holds`` asked before each run of the frame that Dynamo is compiling, if there is one.

    Call this from a function that Dynamo runs for real, as one that is marked constant.
    """
    context = TracingContext.try_get()
    if context is None:
        return
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, guard: Any) -> None:
        description = ["the functions, classes and variables that a graph of fxhooks assumes"]
        # A later release of PyTorch has added the guard's stack as an argument.
        add_guard = builder.guard_manager.root.add_lambda_guard
        stack = [guard.user_stack] if "arg2" in add_guard.__doc__ else []
        add_guard(lambda _: holds(), description, *stack)

    context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(add))
