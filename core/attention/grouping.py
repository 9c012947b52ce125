"""Sorts each head's tokens into equal groups of similar ones, without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_LANDMARKS = 32
"""How many tokens of the other side describe a token, by its scores with them."""
_LANDMARK_STRIDE = 2654435761
"""A stride that falls in step with no picture's width."""
_POWER_ITERATIONS = 2
_EPSILON = 1e-12


class Grouping(NamedTuple):
    """A division of each head's tokens into groups of equal size."""

    tokens: Tensor
    """The index of each member, as `[heads, groups, group size]`."""
    is_padding: Tensor
    """Which members only fill a group up by repeating a token, in the same shape."""


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[i, index[i]]` for each `i`.

    This copies whole rows, which is several times as fast as `gather`.
    """
    offsets = x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    flat_index = (index.flatten(1) + offsets).flatten()
    return x.flatten(0, 1).index_select(0, flat_index).view(*index.shape, *x.shape[2:])


def spaced_indices(count: int, total: int, device: torch.device) -> Tensor:
    """Return the middle index of each of `count` equal parts of `range(total)`."""
    return (2 * torch.arange(count, device=device) + 1) * total // (2 * max(count, 1))


def grid_coordinates(grid: tuple[int, ...], device: torch.device) -> Tensor:
    """Return each token's coordinates in the grid, as `[tokens, axes]`."""
    axes = [torch.arange(side, device=device) for side in grid]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), -1).flatten(0, -2)


def group_tokens(x: Tensor, other: Tensor, coordinates: Tensor, groups: int) -> Grouping:
    """Divide the tokens of `x` into groups of similar ones.

    `x` is the queries and `other` the keys, or the reverse. Both are `[heads, tokens, dim]`. Groups
    are halved again and again across their widest direction, so `groups` is a power of two.
    """
    heads, tokens, _ = x.shape
    points = _features(x, other, coordinates)  # [heads, tokens, features]

    # Some tokens are repeated, so that all groups have the same size.
    padding = spaced_indices(-tokens % groups, tokens, x.device)
    padded_tokens = torch.cat([torch.arange(tokens, device=x.device), padding])
    points = points[:, padded_tokens]
    slots = torch.arange(len(padded_tokens), device=x.device).expand(heads, -1)

    order = slots
    for level in range(groups.bit_length() - 1):
        points = points.reshape(heads << level, -1, points.shape[2])  # [groups, size, features]
        points = points - points.mean(1, keepdim=True)
        permutation = _project_on_widest_direction(points).argsort(stable=True)
        points = take_rows(points, permutation)
        order = order.reshape(permutation.shape).gather(1, permutation)
    members = padded_tokens[order.reshape(heads, -1)]  # [heads, padded tokens]

    # A token ties with its copy, and rounding orders the two. So the later one counts as the copy.
    first_slots = members.new_full((heads, tokens), len(padded_tokens))
    first_slots = first_slots.scatter_reduce(1, members, slots, "amin")
    is_padding = slots > first_slots.gather(1, members)
    return Grouping(members.view(heads, groups, -1), is_padding.view(heads, groups, -1))


def _features(x: Tensor, other: Tensor, coordinates: Tensor) -> Tensor:
    """Return a point for each token, as `[heads, tokens, landmarks + axes]`.

    Tokens are similar if they score alike with some tokens of `other`. Their positions count too,
    as far as neighbouring tokens are similar.
    """
    _, tokens, dim = x.shape
    landmark_indices = torch.arange(_LANDMARKS, device=x.device) * _LANDMARK_STRIDE % other.shape[1]
    landmarks = other[:, landmark_indices]  # [heads, landmarks, dim]
    landmarks = landmarks - landmarks.mean(1, keepdim=True)
    scores = _standardize(x @ landmarks.mT / dim)  # [heads, tokens, landmarks]
    neighbour_correlation = (scores[:, 1:] * scores[:, :-1]).sum((1, 2), keepdim=True) / tokens
    return torch.cat([scores, neighbour_correlation * _standardize(coordinates)], 2)


def _standardize(points: Tensor) -> Tensor:
    """Centre `[..., tokens, features]`, and scale it to a mean squared length of 1."""
    centred = points.float() - points.float().mean(-2, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True).mean(-2, keepdim=True)
    return centred * (variance + _EPSILON).rsqrt()


def _project_on_widest_direction(points: Tensor) -> Tensor:
    """Return where centred `[groups, size, features]` lie along their group's principal axis.

    The axis is found by power iteration, from the farthest point. The result is `[groups, size]`.
    """
    farthest = torch.linalg.vector_norm(points, dim=2).argmax(1, keepdim=True)
    projections = take_rows(points, farthest) @ points.mT  # [groups, 1, size]
    for _ in range(_POWER_ITERATIONS):
        direction = normalize(projections @ points, dim=2)  # [groups, 1, features]
        projections = direction @ points.mT
    return projections[:, 0]
