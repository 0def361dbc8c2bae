"""The private parts of Dynamo and AOTInductor. Importing this file loads neither."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from fxhooks.compat.lookup import private

Function = TypeVar("Function", bound=Callable[..., object])


# Dynamo


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def without_compiling() -> AbstractContextManager[object]:
    """Run code that is under ``torch.compile`` as it is written."""
    return torch.compiler.set_stance("force_eager")


def constant_for_dynamo(function: Function) -> Function:
    """Have Dynamo call a function while it compiles, and keep the result. This does not load it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_for_dynamo
def guard_hook_tables() -> None:
    """Have Dynamo compile again when a module that had no hooks gets one.

    By default it puts no guard on an empty hook table, and so never sees a late hook. The setting
    cannot be limited to one call: after a graph break, Dynamo compiles the model's own functions
    one by one, whenever they first run.
    """
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def compile_again_unless(holds: Callable[[], bool]) -> None:
    """Have ``holds`` asked before each run of the frame that Dynamo is compiling, if there is one.

    Call this from a function that Dynamo runs for real, as one that is marked constant.
    """
    context = torch._guards.TracingContext.try_get()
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


def count_compiled_calls(change: int) -> None:
    """Correct Dynamo's count of the calls of compiled functions, which each such call raises by 1.

    CUDA graphs take a new count for a new step, in which they may overwrite their earlier results.
    ``cudagraph_mark_step_begin`` would make every other user in the process mark its steps too.
    """
    torch._dynamo.mutation_guard.GenerationTracker.generation += change


# AOTInductor


def compile_ahead_of_time(
    module: torch.fx.GraphModule, args: Sequence[torch.Tensor], options: dict[str, Any]
) -> Any:
    """Compile with AOTInductor, and return the files that belong in a package."""
    aot_compile = private("torch._inductor:aot_compile")
    return aot_compile(module, tuple(args), options={"aot_inductor.package": True, **options})


def write_package(path: str, files_by_name: dict[str, Any]) -> None:
    private("torch._inductor.package:package_aoti")(path, files_by_name)


def load_package(path: str, name: str) -> Any:
    return private("torch._inductor.package:load_package")(path, name)
