"""Which values of a graph may share memory, and which nodes may write to it."""

from torch import fx, nn

from fxhooks.ir import effects
from fxhooks.ir.folding import Folding
from fxhooks.ir.nodes import TENSOR, Constant, nodes_in

# A group goes by one of its members: a node, the path of a weight, or the id of a constant.
Group = object


class Memory:
    """An alias analysis: sorts a graph's values into groups that may share memory, by union-find.

    Where it cannot be sure, it takes values to be shared. In ``y = fc(x); v = y.view(-1);
    v.zero_()``, ``y`` and ``v`` are one group, and ``zero_`` writes to that group. So a slice that
    needs ``y`` needs ``zero_`` too, and a feature at ``y`` needs a copy.

    Attributes:
        lasting: the groups that outlive a call: those of inputs, weights and constants.
    """

    def __init__(self, graph: fx.Graph, model: nn.Module) -> None:
        self._parent: dict[Group, Group] = {}
        self._writes: dict[fx.Node, list[fx.Node]] = {}
        self._shares: dict[fx.Node, list[fx.Node]] = {}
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
                self._shares[node] = self._shared_with(node)
                for other in self._shares[node]:
                    self._join(node, other)
        self.lasting = set(map(self.group, outside))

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

    def sources(self, writer: fx.Node) -> set[fx.Node]:
        """The values that a node may write to, and those of which they may be views or parts.

        That is less than their groups, in which all that a container has ever held counts as one.
        """
        found: set[fx.Node] = set()
        pending = nodes_in(self._folding.resolve(self._writes.get(writer, ())))
        while pending:
            if (node := pending.pop()) in found:
                continue
            found.add(node)
            inputs = [] if node.meta.get(TENSOR) else self._stored_in(node)
            pending += nodes_in(self._folding.resolve([*inputs, *self._shares.get(node, ())]))
        return found

    def _stored_in(self, container: fx.Node) -> list[fx.Node]:
        writers = (n for n, to in self._writes.items() if container in self._folding.resolve(to))
        return [each for writer in writers for each in writer.all_input_nodes]

    def _join(self, left: Group, right: Group) -> None:
        left, right = self.group(left), self.group(right)
        if left != right:
            self._parent[left] = right
