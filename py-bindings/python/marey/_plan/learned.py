"""A placer that learns, after Mars: a graph encoder that is pre-trained by contrast, a sequence-to-sequence model that
places a segment at a time, and policy gradients with the replay as the reward."""

from __future__ import annotations

import json
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marey import _native

_WIDTH = 32
_LAYERS = 3
# Nodes in a segment.
_SEGMENT = 128
# Placements in a round, the updates that are made from them, and how far those may move a choice's probability.
_SAMPLES = 32
_EPOCHS = 2
_CLIP = 0.2
_PRETRAINING_STEPS = 100
# The logit of a choice that is not allowed.
_BARRED = -1e9


def learn(placer: _native.Placer, seed: int, seconds: float, *, pretrains: bool = True) -> list[int]:
    """The best placement that was sampled. A seed fixes the samples, and the time decides how many there are."""
    graph = json.loads(placer.features())
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        edges = torch.tensor(graph["edges"], dtype=torch.long).reshape(-1, 2).T
        encoder = _Encoder(_features(graph["groups"]), edges)
        policy = _Policy(encoder, graph["devices"], graph["can_begin"])
        optimizer = torch.optim.Adam(policy.parameters(), lr=0.005)
        began = time.monotonic()
        if pretrains:
            encoder.pretrain(deadline=began + seconds / 4)
        best: _Sample | None = None
        while best is None or time.monotonic() < began + seconds:
            choices, barred = policy.sample()
            samples = _rate(placer, choices.T.tolist())
            best = min(samples) if best is None else min(*samples, best)
            _reinforce(policy, optimizer, choices, barred, costs=torch.tensor([sample.cost for sample in samples]))
        return best.placement


class _Sample(NamedTuple):
    """The lesser of two is the better."""

    overflows_memory: bool
    cost: float
    placement: list[int]


def _rate(placer: _native.Placer, placements: list[list[int]]) -> list[_Sample]:
    ratings = placer.rate(placements)
    return [_Sample(not fits, cost, placement) for (cost, fits), placement in zip(ratings, placements, strict=True)]


class _Encoder(nn.Module):
    """Graph convolutions, in which a node takes the mean of its neighbours."""

    def __init__(self, features: Tensor, edges: Tensor) -> None:
        super().__init__()
        loops = torch.arange(len(features)).expand(2, -1)
        self.features = features
        self.edges = torch.cat([edges, edges.flip(0), loops], 1)
        self.degrees = torch.bincount(self.edges[0])[:, None]
        self.layers = nn.ModuleList(nn.Linear(size, _WIDTH) for size in [features.shape[1]] + [_WIDTH] * (_LAYERS - 1))
        self.activation = nn.PReLU()
        self.judge = nn.Linear(_WIDTH, _WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            around = torch.zeros_like(hidden).index_add(0, self.edges[0], hidden[self.edges[1]]) / self.degrees
            hidden = self.activation(layer(hidden + around))
        return hidden

    def pretrain(self, deadline: float) -> None:
        """Deep Graph Infomax: tell the graph's own nodes from those of one whose features were shuffled."""
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        count = len(self.features)
        truth = torch.cat([torch.ones(count), torch.zeros(count)])
        for _ in range(_PRETRAINING_STEPS):
            if time.monotonic() > deadline:
                return
            real = self(self.features)
            shuffled = self(self.features[torch.randperm(count)])
            verdicts = torch.cat([real, shuffled]) @ self.judge(real.mean(0).sigmoid())
            _descend(optimizer, nn.functional.binary_cross_entropy_with_logits(verdicts, truth))


class _Policy(nn.Module):
    def __init__(self, encoder: _Encoder, devices: int, can_begin: list[bool] | None) -> None:
        super().__init__()
        count = len(encoder.features)
        self.encoder = encoder
        self.devices = devices
        # For a pipeline, whether a stage may begin at each node.
        self.can_begin = can_begin
        self.reader = nn.LSTM(_WIDTH + encoder.features.shape[1], _WIDTH // 2, bidirectional=True)
        self.placed = nn.Embedding(devices + 1, _WIDTH)
        self.writer = nn.LSTM(2 * _WIDTH, _WIDTH)
        self.head = nn.Linear(2 * _WIDTH, devices + 1)
        # The last output is for staying on a device. It starts where a sample changes about once for each device.
        with torch.no_grad():
            self.head.bias[-1] = math.log(max(count, 2))

    def _segments(self) -> list[Tensor]:
        """Each segment is read both ways, starting from the state that the one before it left."""
        features = self.encoder.features
        nodes = torch.cat([nn.functional.layer_norm(self.encoder(features), [_WIDTH]), features], 1)
        state = None
        segments = []
        for part in nodes.split(_SEGMENT):
            read, state = self.reader(part, state)
            segments.append(read)
        return segments

    def _logits(self, segment: Tensor, nodes: Tensor, previous: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The logits of each device for some of a segment's nodes, given the device before each in every sample."""
        inputs = torch.cat([nodes[:, None].expand(-1, previous.shape[1], -1), self.placed(previous)], 2)
        written, state = self.writer(inputs, state)
        attended = (written @ segment.T / math.sqrt(_WIDTH)).softmax(-1) @ segment
        outputs = self.head(torch.cat([written, attended], 2))
        stays = nn.functional.one_hot(previous, self.devices + 1)[..., :-1]
        return outputs[..., :-1] + stays * outputs[..., -1:], state

    @torch.no_grad()
    def sample(self) -> tuple[Tensor, Tensor]:
        """A device for each node and sample, and what the pipeline's order barred there."""
        previous = torch.full([1, _SAMPLES], self.devices)
        used = torch.zeros(1, _SAMPLES, self.devices, dtype=torch.bool)
        state = None
        choices: list[Tensor] = []
        masks = []
        for segment in self._segments():
            for node in segment.split(1):
                logits, state = self._logits(segment, node, previous, state)
                barred = torch.zeros_like(used)
                if self.can_begin is not None and choices:
                    current = nn.functional.one_hot(previous, self.devices).bool()
                    used |= current
                    # A stage goes on, or where one may begin it gives way to a device that has none yet.
                    barred = used & ~current if self.can_begin[len(choices)] else ~current
                previous = torch.multinomial(logits.masked_fill(barred, _BARRED)[0].softmax(-1), 1).T
                choices.append(previous)
                masks.append(barred)
        return torch.cat(choices), torch.cat(masks)

    def forward(self, choices: Tensor, barred: Tensor) -> Tensor:
        """The logarithm of each choice's probability."""
        previous = torch.cat([torch.full([1, _SAMPLES], self.devices), choices[:-1]])
        state = None
        logits = []
        for segment, before in zip(self._segments(), previous.split(_SEGMENT), strict=True):
            found, state = self._logits(segment, segment, before, state)
            logits.append(found)
        return torch.cat(logits).masked_fill(barred, _BARRED).log_softmax(-1).gather(2, choices[..., None])[..., 0]


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _features(groups: list[list[float]]) -> Tensor:
    costs = torch.tensor(groups, dtype=torch.float64)
    shares = costs / costs.sum(0).clamp(min=1e-9)
    # How much of the time and of the memory comes before a node says where a stage should end.
    columns = torch.cat([(shares * len(costs)).log1p(), shares[:, [0, 2]].cumsum(0)], 1)
    return ((columns - columns.mean(0)) / (columns.std(0, correction=0) + 1e-6)).float()


def _reinforce(
    policy: _Policy, optimizer: torch.optim.Optimizer, choices: Tensor, barred: Tensor, costs: Tensor
) -> None:
    """Proximal policy optimisation: makes the cheaper samples likelier."""
    advantages = (costs.mean() - costs) / (costs.std() + 1e-6)
    likelihoods_before = None
    for _ in range(_EPOCHS):
        likelihoods = policy(choices, barred)
        if likelihoods_before is None:
            likelihoods_before = likelihoods.detach()
        ratios = (likelihoods - likelihoods_before).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
        _descend(optimizer, -gains.sum(0).mean())
