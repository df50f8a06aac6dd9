"""More jobs with one mistake each, written after the rules and not used to tune them. They run into light steps."""

import contextlib
import copy
import difflib
import gc
import io
import pickle
import random
import re
import tempfile
import time
import zlib

import numpy
import torch
import torch.distributed as dist
from mistaken_jobs import VOCABULARY, Transformer, adamw, next_token_loss, run_trainer, stack, tokens, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, TensorDataset

STEPS = 90


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return x + self.second(self.norm(self.first(x)).relu())


class Segmenter:
    """A small residual network that labels pixels, with its loop in a class."""

    def __init__(self):
        self.model = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), Residual(24), Residual(24), nn.Conv2d(24, 5, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def fit_batch(self, images):
        self.optimizer.zero_grad()
        scores = self.model(images)
        nn.functional.cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=torch.long)).backward()
        self.optimizer.step()
        return scores.detach()


def images(count=8):
    return torch.randn(count, 3, 40, 40)


def confusion_matrix(scores):
    counts = [[0] * 5 for _ in range(5)]
    for repeat in range(8):
        for label in scores.argmax(1).flatten().tolist():
            counts[repeat % 5][label] += 1
    return counts


def metric_in_python(is_fixed):
    job = Segmenter()
    for step in range(STEPS):
        scores = job.fit_batch(images())
        if not is_fixed or step % 100 == 0:
            confusion_matrix(scores)
        yield


def median_blur(batch):
    windows = numpy.lib.stride_tricks.sliding_window_view(batch.numpy(), (5, 5), axis=(2, 3))
    numpy.median(windows, axis=(-2, -1))
    return batch


def augmenting_in_the_loop(is_fixed):
    job = Segmenter()
    collate = (lambda samples: median_blur(torch.stack(samples))) if is_fixed else torch.stack
    for batch in DataLoader(list(images(8 * STEPS)), 8, collate_fn=collate, num_workers=int(is_fixed)):
        yield job.fit_batch(batch if is_fixed else median_blur(batch))


def snapshot_weights(model):
    return zlib.compress(pickle.dumps([parameter.detach().numpy() for parameter in model.parameters()]), 6)


def uploading_weights(is_fixed):
    model = Transformer(width=96)
    optimizer = adamw(model)
    for step in range(STEPS):
        yield train(model, optimizer, tokens())
        if step % (100 if is_fixed else 2) == 0:
            snapshot_weights(model)


class RemoteFiles(Dataset):
    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, index):
        return self.download(index)

    def download(self, _index):
        time.sleep(0.004)
        return images(1)[0]


def reading_from_slow_storage(is_fixed):
    job = Segmenter()
    for batch in DataLoader(RemoteFiles(), 8, num_workers=4 * is_fixed):
        yield job.fit_batch(batch)


class Documents(Dataset):
    TEXT = " ".join(f"word{number}, said {number}." for number in range(2500))

    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, _index):
        self.clean(self.TEXT)
        return tokens(batch=1)[0]

    def clean(self, text):
        return [re.sub(r"\W", "", word).lower() for word in text.split()]


def too_few_workers(is_fixed):
    """With one other core, the remedy that helps is to clean the text once."""
    model, documents = Transformer(width=64), Documents()
    optimizer = adamw(model)
    if is_fixed:
        documents.TEXT = ""
    for batch in DataLoader(documents, 8, num_workers=1):
        yield train(model, optimizer, batch)


def short_epochs(is_fixed):
    job, data = Segmenter(), TensorDataset(images(8 * 5))
    loader = DataLoader(data, 8, num_workers=3, persistent_workers=is_fixed)
    for _ in range(STEPS // 5):
        for (batch,) in loader:
            yield job.fit_batch(batch)


def freeing_memory_by_hand(is_fixed):
    job, index = Segmenter(), [{"id": [number]} for number in range(150_000)]
    for _ in range(STEPS):
        yield job.fit_batch(images())
        if not is_fixed:
            gc.collect()
    del index


def save_last(model, optimizer, folder):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/last.pt")


def saving_the_last_step(is_fixed):
    model = Transformer(width=256, depth=3)
    optimizer = adamw(model)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(STEPS):
            yield train(model, optimizer, tokens(batch=2))
            if step % (500 if is_fixed else 5) == 0:
                save_last(model, optimizer, folder)


def perplexity(model, loader):
    model.eval()
    with torch.inference_mode():
        losses = [next_token_loss(model(batch), batch) for (batch,) in loader]
    model.train()
    return torch.stack(losses).mean().exp()


def early_stopping_every_few_steps(is_fixed):
    model, held_out = Transformer(), DataLoader(TensorDataset(tokens(batch=128)), 16)
    optimizer = adamw(model)
    for step in range(STEPS):
        yield train(model, optimizer, tokens())
        if step % (500 if is_fixed else 6) == 0:
            perplexity(model, held_out)


def hunting_a_nan(is_fixed):
    cell, head = nn.GRUCell(32, 64), nn.Linear(64, 1)
    optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], fused=True)
    for _ in range(STEPS):
        with contextlib.nullcontext() if is_fixed else torch.autograd.detect_anomaly():
            state = None
            for frame in torch.randn(12, 64, 32):
                state = cell(frame, state)
            head(state).square().mean().backward()
        optimizer.step()
        yield optimizer.zero_grad()


def wide_tables_with_plain_adam(is_fixed):
    model = nn.Sequential(
        nn.Embedding(20_000, 128), nn.Flatten(), nn.Linear(128 * 16, 512), nn.ReLU(), nn.Linear(512, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=is_fixed)
    for _ in range(STEPS):
        model(torch.randint(20_000, (128, 16))).square().mean().backward()
        optimizer.step()
        yield optimizer.zero_grad()


def warm_up_loss(scores, step):
    return scores.square().mean() * [min(1.0, 0.1 * stage) for stage in range(STEPS)][step]


def compiling_on_a_python_number(is_fixed):
    torch._dynamo.config.recompile_limit = 1000
    job, criterion = Segmenter(), torch.compile(warm_up_loss, backend="aot_eager", dynamic=False)
    for step in range(STEPS):
        criterion(job.model(images()), 1 if is_fixed else step // 5).backward()
        job.optimizer.step()
        yield job.optimizer.zero_grad()


def keep_best(records):
    return copy.deepcopy(sorted(records, key=lambda record: record["loss"]))


def records_that_pile_up(is_fixed):
    job, records = Segmenter(), []
    for _ in range(STEPS):
        yield job.fit_batch(images())
        records += [{"loss": random.random()} for _ in range(100)]
        records = keep_best(records)[: 100 if is_fixed else None]


def microbatches_that_all_reduce(is_fixed):
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(768, 768) for _ in range(4))))
    optimizer = adamw(model)
    for _ in range(STEPS):
        for microbatch in range(3):
            with model.no_sync() if is_fixed and microbatch < 2 else contextlib.nullcontext():
                model(torch.randn(16, 768)).square().mean().backward()
        optimizer.step()
        yield optimizer.zero_grad()


def average_gradients(model, is_fixed):
    gradients = [parameter.grad for parameter in model.parameters()]
    for gradient in [torch.cat([it.flatten() for it in gradients])] if is_fixed else gradients:
        dist.all_reduce(gradient)


def data_parallel_by_hand(is_fixed):
    model = Transformer(width=32, depth=8)
    optimizer = adamw(model)
    for _ in range(STEPS):
        batch = tokens(batch=4, length=32)
        next_token_loss(model(batch), batch).backward()
        average_gradients(model, is_fixed)
        optimizer.step()
        yield optimizer.zero_grad()


def sharding_each_convolution(is_fixed):
    blocks = [nn.Sequential(Residual(8), Residual(8)) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks)
    leaves = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
    for unit in [*(blocks if is_fixed else leaves), model]:
        fully_shard(unit)
    optimizer = adamw(model)
    for _ in range(STEPS):
        model(images(4)).square().mean().backward()
        optimizer.step()
        yield optimizer.zero_grad()


def compare_samples(_model):
    one, other = (" ".join(map(str, tokens(batch=1, length=VOCABULARY)[0].tolist())) for _ in range(2))
    print(difflib.SequenceMatcher(None, one, other, autojunk=False).ratio(), file=io.StringIO())


def trainer_that_scores_samples(is_fixed):
    return run_trainer(stack, (lambda _: None) if is_fixed else compare_samples)
