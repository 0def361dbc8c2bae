"""``torch.export`` interprets a GraphModule's graph, and gives it keyword inputs by position."""

import inspect
from types import FrameType

from torch import fx, nn

from fxhooks.compat import fx_internals
from fxhooks.errors import HookError


class _WholeCall(fx.CodeGen):
    """Regroups the flat inputs that ``torch.export`` passes into ``args`` and ``kwargs``."""

    def process_inputs(self, *args: object) -> tuple[object, ...]:
        _, kwargs = fx_internals.exported_call(inspect.currentframe()) or (None, {})
        return args[: len(args) - len(kwargs)], kwargs


def graph_that_calls(gm: nn.Module) -> fx.Graph:
    """A graph that only calls ``gm``, with the arguments that were given to ``torch.export``."""
    graph = fx.Graph()
    graph.set_codegen(_WholeCall())
    inputs = graph.placeholder("args"), graph.placeholder("kwargs")
    graph.output(graph.call_function(lambda args, kwargs: gm(*args, **kwargs), inputs))
    return graph


def in_order_of_placeholders(
    args: tuple[object, ...], frame: FrameType | None
) -> tuple[object, ...]:
    """The inputs of a call, one for each placeholder.

    Args:
        frame: that of the code generator's ``process_inputs``.
    """
    call = fx_internals.exported_call(frame)
    if call is None:
        return args
    gm, kwargs = call
    values, left = list(args[: -len(kwargs)]), dict(kwargs)
    for node in gm.graph.find_nodes(op="placeholder")[len(values) :]:
        if node.target not in left and not node.args:
            break
        values.append(left.pop(node.target) if node.target in left else node.args[0])
    if left:
        raise HookError(
            f"Cannot export {type(gm).__name__} with the keyword {next(iter(left))!r}: its graph "
            "has no such input, or lacks an earlier one. Export with the inputs of the trace."
        )
    return tuple(values)
