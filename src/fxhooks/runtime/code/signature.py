"""The parameters of a generated ``forward``, which are those of the model's."""

from typing import Any, NamedTuple

from torch import fx


class Convention(NamedTuple):
    """What placeholders cannot say about how a model is called."""

    keyword_only: tuple[str, ...] = ()
    # A decorator may treat a keyword differently, so the model is called as it was traced.
    by_position: int = 0

    def unbind(
        self, placeholders: list[fx.Node], values: tuple[Any, ...]
    ) -> tuple[list[object], dict[str, object]]:
        """Arguments for the model's own ``forward``, from the value of each parameter."""
        pairs = [
            (str(node.target), node, value)
            for node, value in zip(placeholders, values, strict=True)
        ]
        has_extras = any(name.count("*") == 1 and value for name, _, value in pairs)
        args: list[object] = []
        kwargs: dict[str, object] = {}
        for index, (name, node, value) in enumerate(pairs):
            if name.startswith("**"):
                kwargs.update(value)
            elif name.startswith("*"):
                args.extend(value)
            elif name not in self.keyword_only and (has_extras or index < self.by_position):
                args.append(value)
            elif not (node.args and node.args[0] is value):
                kwargs[name] = value
        return args, kwargs
