"""More jobs with one mistake each, written after the rules and not used to tune them. They run into light steps."""

import contextlib
import csv
import gc
import json
import random
import tempfile
import time

import torch
import torch.distributed as dist
from mistaken_jobs import VOCABULARY, Transformer, adamw, next_token_loss, run_trainer, stack, tokens, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, TensorDataset

STEPS = 80
CLASSES = 12


def separable(channels):
    depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    return nn.Sequential(depthwise, nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), nn.GELU())


class Classifier:
    """A small network of separable convolutions, with its optimizer."""

    def __init__(self, channels=64, depth=3):
        blocks = (separable(channels) for _ in range(depth))
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
        self.model = nn.Sequential(nn.Conv2d(3, channels, 2, stride=2), *blocks, *head)
        self.optimizer = adamw(self.model)

    def update(self, pictures):
        logits = self.model(pictures)
        nn.functional.cross_entropy(logits, torch.arange(len(pictures)) % CLASSES).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits.detach()


def pictures(count=16, side=40):
    return torch.randn(count, 3, side, side)


def language_model(**shape):
    model = Transformer(**shape)
    return model, adamw(model)


def edit_distance(one, other):
    row = list(range(len(other) + 1))
    for position, letter in enumerate(one, 1):
        before, row = row, [position]
        for column, theirs in enumerate(other, 1):
            row.append(min(before[column] + 1, row[-1] + 1, before[column - 1] + (letter != theirs)))
    return row[-1]


def edit_distance_each_step(is_fixed):
    model, optimizer = language_model()
    for step in range(STEPS):
        yield train(model, optimizer, tokens())
        if step % (200 if is_fixed else 1) == 0:
            edit_distance(*tokens(batch=2, length=260).tolist())


def mask_spans(batch):
    rows = batch.tolist()
    for row in rows:
        for _ in range(2500):
            start = random.randrange(len(row) - 3)
            row[start : start + 3] = sorted(row[start : start + 3])
    return torch.tensor(rows)


def masks_built_in_python(is_fixed):
    model, optimizer = language_model()
    prepared = mask_spans(tokens())
    for _ in range(STEPS):
        yield train(model, optimizer, prepared if is_fixed else mask_spans(tokens()))


def write_predictions(logits, folder):
    with open(f"{folder}/predictions.csv", "w", newline="") as file:
        csv.writer(file).writerows(logits.tolist() * 120)


def writing_predictions(is_fixed):
    job = Classifier()
    with tempfile.TemporaryDirectory() as folder:
        for step in range(STEPS):
            logits = job.update(pictures())
            if step % (200 if is_fixed else 1) == 0:
                write_predictions(logits, folder)
            yield


def is_preempted():
    time.sleep(0.045)


def polling_a_scheduler(is_fixed):
    job = Classifier()
    for step in range(STEPS):
        yield job.update(pictures())
        if step % (200 if is_fixed else 3) == 0:
            is_preempted()


class JsonLines(Dataset):
    LINE = json.dumps([{"token": number % VOCABULARY, "score": number / 7} for number in range(4000)])

    def __init__(self, is_parsed):
        self.parsed = self.parse(self.LINE) if is_parsed else None

    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, _index):
        return self.parse(self.LINE) if self.parsed is None else self.parsed

    def parse(self, line):
        return torch.tensor([entry["token"] for entry in json.loads(line)][:64])


def parsing_records_in_the_loader(is_fixed):
    model, optimizer = language_model()
    for batch in DataLoader(JsonLines(is_parsed=is_fixed), 8):
        yield train(model, optimizer, batch)


class Shards(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, _index):
        return self.read_shard()

    def read_shard(self):
        time.sleep(0.09)
        return tokens(batch=16)


def one_worker_on_a_network_disk(is_fixed):
    model, optimizer = language_model()
    for batch in DataLoader(Shards(), None, num_workers=6 if is_fixed else 1):
        yield train(model, optimizer, batch)


def a_loader_for_each_shard(is_fixed):
    model, optimizer = language_model()
    loader = DataLoader(TensorDataset(tokens(batch=8 * 4)), 8, num_workers=2, persistent_workers=is_fixed)
    for _ in range(STEPS // 4):
        for (batch,) in loader:
            yield train(model, optimizer, batch)


def collecting_after_each_few_steps(is_fixed):
    model, optimizer = language_model()
    vocabulary = {f"word{number}": [number] for number in range(400_000)}
    for step in range(STEPS):
        yield train(model, optimizer, tokens())
        if step % 3 == 0 and not is_fixed:
            gc.collect()
    del vocabulary


def store(job, replay_buffer, path):
    torch.save([job.model.state_dict(), job.optimizer.state_dict(), replay_buffer], path)


def keeping_every_few_steps(is_fixed):
    job, replay_buffer = Classifier(), pictures(2500)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(STEPS):
            yield job.update(pictures())
            if step % (400 if is_fixed else 4) == 0:
                store(job, replay_buffer, f"{folder}/{step % 8}.pt")


def accuracy(model, loader):
    model.eval()
    with torch.no_grad():
        hits = [(model(batch).argmax(1) == 0).float().mean() for (batch,) in loader]
    model.train()
    return torch.stack(hits).mean()


def scoring_the_test_set(is_fixed):
    job, test_set = Classifier(), DataLoader(TensorDataset(pictures(320)), 32)
    for step in range(STEPS):
        yield job.update(pictures())
        if step % (400 if is_fixed else 8) == 0:
            accuracy(job.model, test_set)


def anomaly_mode_from_a_flag(is_fixed):
    torch.autograd.set_detect_anomaly(not is_fixed)
    job = Classifier(channels=16, depth=16)
    for _ in range(STEPS):
        yield job.update(pictures(4, side=16))


def many_heads_with_plain_adamw(is_fixed):
    trunk, heads = nn.Linear(256, 1024), nn.ModuleList(nn.Linear(1024, 256) for _ in range(12))
    optimizer = torch.optim.AdamW([*trunk.parameters(), *heads.parameters()], fused=is_fixed)
    for _ in range(STEPS):
        features = trunk(torch.randn(16, 256)).relu()
        sum(head(features).square().mean() for head in heads).backward()
        optimizer.step()
        yield optimizer.zero_grad()


def dice_loss(maps):
    shares = maps.sigmoid()
    return 1 - 2 * shares.sum() / (shares.square().sum() + 1)


def compiling_for_each_image_size(is_fixed):
    torch._dynamo.config.recompile_limit = 1000
    job, criterion = Classifier(), torch.compile(dice_loss, backend="aot_eager", dynamic=is_fixed)
    for step in range(STEPS):
        criterion(job.model[:-3](pictures())[: 16 - step // 6]).backward()
        job.optimizer.step()
        yield job.optimizer.zero_grad()


def smooth(curve):
    return [sum(curve[max(0, end - 20) : end]) / 20 for end in range(len(curve))]


def a_curve_smoothed_from_its_start(is_fixed):
    model, optimizer = language_model()
    curve = []
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
        curve += torch.rand(500).tolist()
        smooth(curve[-500:] if is_fixed else curve)


def accumulate(model, batches, skips_syncs):
    for batch in batches:
        with model.no_sync() if skips_syncs and batch is not batches[-1] else contextlib.nullcontext():
            next_token_loss(model(batch), batch).backward()


def accumulating_in_a_helper(is_fixed):
    model = DistributedDataParallel(Transformer(width=192, depth=3))
    optimizer = adamw(model)
    for _ in range(STEPS):
        accumulate(model, [tokens(batch=1, length=24) for _ in range(3)], is_fixed)
        optimizer.step()
        yield optimizer.zero_grad()


def average_statistics(model, is_fixed):
    statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    for tensor in [torch.cat(statistics)] if is_fixed else statistics:
        dist.all_reduce(tensor.clone())


def averaging_each_buffer(is_fixed):
    job = Classifier(channels=16, depth=20)
    for _ in range(STEPS):
        yield job.update(pictures(4, side=16))
        average_statistics(job.model, is_fixed)


def sharding_each_projection(is_fixed):
    stages = [nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(7))) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), *stages, nn.Linear(64, VOCABULARY))
    for unit in [*(stages if is_fixed else [layer for stage in stages for layer in stage]), model]:
        fully_shard(unit)
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())


def histogram_of_weights(model):
    counts = {}
    for weight in model.transformer.h[0].mlp.c_fc.weight.flatten().tolist():
        counts[round(weight, 2)] = counts.get(round(weight, 2), 0) + 1
    return counts


def trainer_that_plots_gradients(is_fixed):
    return run_trainer(stack, (lambda _: None) if is_fixed else histogram_of_weights)
