"""A placer that learns which moves improve a placement. As in Mars, its policy is pre-trained, and goes on learning on
the graph at hand with the replay as its reward.

It starts from the search's plan. In each round a small network scores a few hundred moves, each of which gives a run of
nodes another device. It sees the devices' loads, and the run's time, memory and transfers. The eight moves that it
picks are scored as in the search, the best is made, and the network learns from all eight. The seed fixes its moves,
and the time how many there are. `benches/pretrain_placer.py` trained the shipped weights on generated graphs.

It makes moves, and does not place every node anew as Mars does, because seconds allow only a few thousand replays. One
reward for hundreds of choices is then too little to learn from, and even moves at random do better. A graph encoder
adds nothing that the nodes' costs do not say, so pre-training one would not help either.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marey import _native
from marey._plan.moves import FEATURE_COUNT, Graph

# `benches/pretrain_placer.py` writes them.
WEIGHTS = Path(__file__).with_name("placer_weights.json")

_WIDTH = 32
# The moves that the policy sees in a round, and those of them that are replayed.
_DRAWN = 512
_TRIED = 8
_LEARNING_RATE = 0.002
# A move that makes the step longer by this share is taken about once in three times, at the start of a sweep.
_TEMPERATURE = 0.01
_ROUNDS_IN_A_SWEEP = 600


class Rated(NamedTuple):
    """The lesser of two is the better. The cost is the logarithm of the step, with a penalty for memory."""

    overflows_memory: bool
    cost: float
    placement: list[int]
    loads: list[int]


def learn(placer: _native.Placer, seed: int, seconds: float) -> list[int]:
    """The search's placement, or a better one. A seed fixes the moves, and the time decides how many there are."""
    deadline = time.monotonic() + seconds
    with seeded(seed):
        rounds = improve(placer, placer.search(seed), pretrained_policy())
        return next(best.placement for best in rounds if time.monotonic() >= deadline)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's random numbers, default device and gradient mode as they were."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


def new_policy() -> nn.Module:
    """It gives each move a score."""
    layers = nn.Linear(FEATURE_COUNT, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 1)
    return nn.Sequential(*layers).float()


def pretrained_policy() -> nn.Module:
    policy = new_policy()
    nn.utils.vector_to_parameters(
        torch.tensor(json.loads(WEIGHTS.read_text()), dtype=torch.float32), policy.parameters()
    )
    return policy


def improve(placer: _native.Placer, start: list[int], policy: nn.Module) -> Iterator[Rated]:
    """Yields the best placement so far, before each round of moves. The policy is trained meanwhile."""
    graph = Graph(json.loads(placer.features()))
    optimizer = torch.optim.Adam(policy.parameters(), lr=_LEARNING_RATE)
    [best] = [current] = _rate(placer, [start])
    while True:
        for cooled in torch.linspace(1, 0, _ROUNDS_IN_A_SWEEP).tolist():
            yield best
            placement = torch.tensor(current.placement)
            moves = graph.draw_moves(placement, torch.tensor(current.loads, dtype=torch.float64), _DRAWN)
            if len(moves.first) == 0:
                continue
            scores = policy(moves.features)[:, 0]
            chosen = torch.multinomial(scores.detach().softmax(0) + 1e-9, min(_TRIED, len(scores)))
            tried = _rate(placer, [moves.applied(index, placement).tolist() for index in chosen.tolist()])
            gains = torch.tensor([_energy(current) - _energy(rated) for rated in tried])
            _reinforce(optimizer, scores[chosen], gains)

            best = min(best, *tried)
            if gains.max() > _TEMPERATURE * cooled**2 * math.log(torch.rand(1).item() + 1e-12):
                current = tried[int(gains.argmax())]
        current = best


def _rate(placer: _native.Placer, placements: list[list[int]]) -> list[Rated]:
    ratings = zip(placer.rate(placements), placements, strict=True)
    return [Rated(not fits, cost, placement, loads) for (cost, fits, loads), placement in ratings]


def _energy(rated: Rated) -> float:
    """The step shows nothing of a gain on any device but the busiest, so the others' loads count too."""
    busiest = max(*rated.loads, 1)
    return rated.cost + math.log(max(sum((load / busiest) ** 8 for load in rated.loads), 1)) / 8


def _reinforce(optimizer: torch.optim.Optimizer, scores: Tensor, gains: Tensor) -> None:
    """Makes the better of the tried moves likelier. Gains differ by orders of magnitude, so they are compressed."""
    wanted = (gains * 1000).asinh().softmax(0)
    optimizer.zero_grad()
    (-wanted * scores.log_softmax(0)).sum().backward()
    optimizer.step()
