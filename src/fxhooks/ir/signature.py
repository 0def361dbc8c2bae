"""The parameters of a generated ``forward``, which are those of the model's."""

from typing import Any, NamedTuple

from torch import fx


class Parameter(NamedTuple):
    """One parameter of ``forward``."""

    name: str  # as in the signature: `x`, `*args` or `**kwargs`
    default: tuple[object, ...]  # one value, or empty if it has no default


def parameters_of(placeholders: list[fx.Node]) -> list[Parameter]:
    """The placeholders as plain data, since Dynamo cannot look into a node."""
    return [Parameter(str(node.target), node.args) for node in placeholders]


class Convention(NamedTuple):
    """What placeholders cannot say about how a model is called."""

    keyword_only: tuple[str, ...] = ()
    # How many arguments the trace passed by position. A decorator on `forward` may treat keywords
    # differently, so the model is always called in that way.
    by_position: int = 0

    def unbind(
        self, parameters: list[Parameter], values: tuple[Any, ...]
    ) -> tuple[list[object], dict[str, object]]:
        """Arguments for the model's own ``forward``, from the value of each parameter."""
        pairs = [(*each, value) for each, value in zip(parameters, values, strict=True)]
        has_extras = any(name.count("*") == 1 and value for name, _, value in pairs)
        args: list[object] = []
        kwargs: dict[str, object] = {}
        for index, (name, default, value) in enumerate(pairs):
            if name.startswith("**"):
                kwargs.update(value)
            elif name.startswith("*"):
                args.extend(value)
            elif name not in self.keyword_only and (has_extras or index < self.by_position):
                args.append(value)
            elif not (default and default[0] is value):
                kwargs[name] = value
        return args, kwargs
