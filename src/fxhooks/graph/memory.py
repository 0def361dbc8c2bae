"""Which values of a graph may share memory, and which nodes may write to it."""

from torch import fx, nn

from fxhooks.graph import effects
from fxhooks.graph.folding import Folding
from fxhooks.runtime.nodes import TENSOR, Constant

# A group goes by one of its members: a node, the path of a weight, or the id of a constant.
Group = object


class Memory:
    """Sorts nodes into groups. Where it cannot be sure, it takes values to be shared."""

    def __init__(self, graph: fx.Graph, model: nn.Module) -> None:
        self._parent: dict[Group, Group] = {}
        self._writes: dict[fx.Node, list[fx.Node]] = {}
        self._model, self._folding = model, Folding(graph)
        outside = list(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if node.op == "get_attr":
                self._join(node, node.target)
                outside.append(node)
            elif isinstance(node.target, Constant) and not callable(node.target.value):
                self._join(node, id(node.target.value))
                outside.append(node)
            elif node.op not in ("placeholder", "output"):
                self._writes[node] = effects.written_by(node, model)
                for other in self._shared_with(node):
                    self._join(node, other)
        self.lasting = set(map(self.group, outside))  # what outlives a call

    def _shared_with(self, node: fx.Node) -> list[fx.Node]:
        shared, written = effects.shared_with(node, self._model), self._writes[node]
        if written and node.meta.get(TENSOR) and effects.writes_for_sure(node, self._model):
            shared = [each for each in shared if each in written] or shared  # as in ``a += b``
        # A size has no memory. Else it would tie together all the views that are made with it.
        return [each for each in shared if each.meta.get(TENSOR) is not False]

    def group(self, node: Group) -> Group:
        while node in self._parent:
            self._parent[node] = self._parent.get(self._parent[node], self._parent[node])
            node = self._parent[node]
        return node

    def written_by(self, node: fx.Node) -> set[Group]:
        return set(map(self.group, self._writes.get(node, ())))

    def surely_overwrites(self, writer: fx.Node, node: fx.Node) -> bool:
        resolve = self._folding.resolve
        is_target = any(resolve(each) is resolve(node) for each in self._writes.get(writer, ()))
        return is_target and effects.writes_for_sure(writer, self._model)

    def _join(self, left: Group, right: Group) -> None:
        left, right = self.group(left), self.group(right)
        if left != right:
            self._parent[left] = right
