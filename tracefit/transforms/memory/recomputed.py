"""Which forward values the backward pass makes again. This sees plain data, and imports no Thunder."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import networkx as nx


@dataclass(frozen=True)
class Node:
    """A value of the forward pass, kept under the key "value" of its graph node. Edges run from inputs to results."""

    region: Hashable | None = None  # The call of a selected module that made it.
    view_of: str | None = None
    pinned: bool = False  # It cannot be made again, or the user asked to keep it.
    transient: bool = False  # It must not be saved.
    copy_of: str | None = None  # Its only input, if that has the same sizes: a cast, for one.


def choose_recomputed(
    graph: nx.DiGraph, chosen: Collection[str] = (), kept: Collection[str] = (), offloaded: Collection[str] = ()
) -> set[str]:
    """The values to make again if the backward pass needs them. All others are saved if it does.

    Inside a region everything is made again, except what leaves it: that is some other code's input, and saving it is
    what ends the chain of recomputation. The graph's nodes must be in the order of the trace.

    The values `chosen` are made again too, and so are the views of `offloaded` ones. Transient values that are `kept`
    are not.
    """
    nodes: dict[str, Node] = dict(graph.nodes(data="value"))
    storage: dict[str, str] = {}
    for name, node in nodes.items():
        storage[name] = name if node.view_of is None else storage[node.view_of]

    leaving = {
        storage[source]
        for source, user in graph.edges
        if nodes[user].view_of is None and nodes[user].region != nodes[storage[source]].region
    }
    transient: set[str] = set()
    recomputed: set[str] = set()
    for name, node in nodes.items():
        if (
            (node.transient and name not in kept)
            or node.view_of in transient
            or (node.copy_of in transient and not node.pinned)
        ):
            transient.add(name)
        elif node.view_of is not None:
            if node.view_of in recomputed or node.view_of in offloaded:
                recomputed.add(name)
        elif name in chosen or (node.region is not None and not (node.pinned or node.transient or name in leaving)):
            recomputed.add(name)
    return recomputed | transient
