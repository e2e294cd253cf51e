"""What the graph networks have in common. `edges` has a row of source nodes and a row of target nodes."""

import torch
from torch import Tensor


def random_edges(graphs: int, nodes: int, edges: int) -> Tensor:
    """For `graphs` graphs of that size, whose nodes are numbered one after another."""
    return (torch.randint(nodes, (2, graphs, edges)) + nodes * torch.arange(graphs)[:, None]).flatten(1)


def summed(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    return messages.new_zeros(nodes, *messages.shape[1:]).index_add_(0, targets, messages)
