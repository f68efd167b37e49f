"""Rewrites a gated epilogue so that every output is as wide as the pairs."""

from __future__ import annotations

import functools
from dataclasses import replace

from cutlass_ops.arguments.dtypes import Kind
from cutlass_ops.epilogues.graph import PARTS, Builder, Graph, Output
from cutlass_ops.epilogues.operations import OPERATIONS

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


@functools.lru_cache(maxsize=256)
def fold(graph: Graph) -> Graph:
    """A full-width output becomes one for each member of the pair, or one reduction over both."""
    if graph.pairing is None:
        return graph
    builder, columns = Builder(graph.nodes), graph.rank - 1
    outputs: list[Output] = []
    for output in graph.outputs:
        if output.is_paired:
            outputs.append(output)
            continue
        members = {part: builder.take(output.node, graph.rank, columns, part) for part in PARTS[graph.pairing]}
        if output.reduction is None or columns in output.dims:
            outputs += [replace(output, node=node, is_paired=True, part=part) for part, node in members.items()]
            continue
        kind: Kind = "float" if graph.nodes[output.node].kind == "float" else "int"
        both = [builder.convert(node, kind) for node in members.values()]
        node = builder.add(OPERATIONS[_COMBINE[output.reduction]], both, kind)
        outputs.append(replace(output, node=node, is_paired=True))
    nodes, kept = builder.pruned(outputs)
    return replace(graph, nodes=nodes, outputs=kept)
