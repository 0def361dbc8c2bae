import torch
from torch import fx

from fxhooks.ir import node_ids, nodes


def _numbered_graph():
    graph = fx.symbolic_trace(lambda x: x.sin().relu()).graph
    for serial, node in enumerate(graph.nodes):
        node.meta[nodes.SERIAL] = serial
    return graph


def _add(neighbour, after, purpose, count=1):
    graph = neighbour.graph
    with graph.inserting_before(neighbour.next if after else neighbour):
        added = [graph.call_function(torch.ones, (1,)) for _ in range(count)]
    node_ids.number(added, neighbour, purpose)
    return added


def test_added_nodes_sort_where_they_stand_and_never_collide():
    graph = _numbered_graph()
    _, sin, relu, _ = graph.nodes
    _add(sin, after=True, purpose=0, count=300)
    first, *_ = _add(relu, after=False, purpose=node_ids.REPLACING, count=20)
    _add(first, after=False, purpose=0, count=2)
    _add(first, after=True, purpose=70_000, count=2)
    ids = [node_ids.id_of(node) for node in graph.nodes]
    assert ids == sorted(set(ids))


def test_a_node_beside_one_without_an_id_gets_none():
    graph = fx.symbolic_trace(lambda x: x.sin()).graph
    (added,) = _add(graph.output_node(), after=False, purpose=0)
    assert node_ids.id_of(added) is None
