"""Sorts each head's tokens into equal groups of like ones, with no wait for the device."""

import torch
from torch import Tensor

_LANDMARKS, _TURNS = 32, 2
_SCATTER = 2654435761  # a stride that falls in step with no picture's width


def rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[i, index[i]]` for each `i`, by whole rows, which is several times as fast as `gather`."""
    flat = index.flatten(1) + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, flat.flatten()).view(*index.shape, *x.shape[2:])


def evenly(count: int, total: int, device: torch.device) -> Tensor:
    return (2 * torch.arange(count, device=device) + 1) * total // (2 * max(count, 1))


def places_in(grid: tuple[int, ...], device: torch.device) -> Tensor:
    """Each token's coordinates, as `[tokens, axes]`."""
    return torch.stack(
        torch.meshgrid([torch.arange(side, device=device) for side in grid], indexing="ij"), -1
    ).flatten(0, -2)


def _of_unit_spread(x: Tensor) -> Tensor:
    x = x.float() - x.float().mean(-2, keepdim=True)
    return x * (x.square().sum(-1, keepdim=True).mean(-2, keepdim=True) + 1e-12).rsqrt()


def grouped(x: Tensor, other: Tensor, places: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The rows of `x` as `[heads, groups, rows]`, and which of those only fill a group up by repeating a row.

    Rows are alike if they score alike with some rows of the `other`, and, as far as neighbours are alike, if they lie
    at near `places`. Each group is halved across its widest direction, so `groups` is a power of two.
    """
    (heads, count, _), device = x.shape, x.device
    landmarks = other[:, torch.arange(_LANDMARKS, device=device) * _SCATTER % other.shape[1]]
    scores = _of_unit_spread(x @ (landmarks - landmarks.mean(1, keepdim=True)).mT / x.shape[2])
    likeness = (scores[:, 1:] * scores[:, :-1]).sum((1, 2), keepdim=True) / count  # of neighbours
    points = torch.cat([scores, likeness * _of_unit_spread(places)], 2)
    originals = torch.cat(
        [torch.arange(count, device=device), evenly(-count % groups, count, device)]
    )
    points, order = (
        points[:, originals],
        torch.arange(len(originals), device=device).expand(heads, -1),
    )
    for level in range(groups.bit_length() - 1):
        points = points.reshape(heads << level, -1, points.shape[2])
        points = points - points.mean(1, keepdim=True)
        along = (
            rows(points, torch.linalg.vector_norm(points, dim=2).argmax(1, keepdim=True))
            @ points.mT
        )
        for _ in range(_TURNS):
            along = torch.nn.functional.normalize(along @ points, dim=2) @ points.mT
        ranks = along[:, 0].argsort(stable=True)
        points, order = rows(points, ranks), order.reshape(ranks.shape).gather(1, ranks)
    # A row ties with its copy, and rounding orders the two. So whichever came later counts as the copy.
    order, slots = (
        originals[order.reshape(heads, -1)],
        torch.arange(len(originals), device=device).expand(heads, -1),
    )
    firsts = order.new_full((heads, count), len(originals)).scatter_reduce(1, order, slots, "amin")
    return order.view(heads, groups, -1), (slots > firsts.gather(1, order)).view(heads, groups, -1)
