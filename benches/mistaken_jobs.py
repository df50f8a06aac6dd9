"""Ordinary training jobs, each with one mistake or with the fix that marey prints for it."""

import contextlib
import gc
import hashlib
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import marey

STEPS = 48
VOCABULARY = 256


class Transformer(nn.Module):
    def __init__(self, width=128, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(depth))
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def convolutional():
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 32), (32, 64), (64, 64))]
    return nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), nn.Linear(64 * 16, 10))


def tokens(batch=8, length=64):
    return torch.randint(VOCABULARY, (batch, length))


def next_token_loss(logits, batch):
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch.roll(-1, 1).flatten())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def train(model, optimizer, batch):
    next_token_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()


# Each job below takes `is_fixed`, and yields after each step.


def tokenise(text):
    counts = {}
    for start in range(len(text) - 3):
        counts[text[start : start + 3]] = counts.get(text[start : start + 3], 0) + 1
    return tokens()


def tokenising_in_the_loop(is_fixed):
    model, text = Transformer(), "the quick brown fox " * 5000
    optimizer, ready = adamw(model), tokenise(text)
    for _ in range(STEPS):
        yield train(model, optimizer, ready if is_fixed else tokenise(text))


def log_weights(model):
    return json.dumps(model.head.weight.tolist())


def logging_every_step(is_fixed):
    model = Transformer()
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
        if not is_fixed:
            log_weights(model)


def send_metrics():
    time.sleep(0.02)


def waiting_for_a_tracker(is_fixed):
    model = Transformer()
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
        if is_fixed:
            threading.Thread(target=send_metrics).start()
        else:
            send_metrics()


def collecting_every_step(is_fixed):
    model = Transformer()
    optimizer = adamw(model)
    gc.unfreeze()
    if is_fixed:
        gc.collect()
        gc.freeze()
    for step in range(STEPS):
        yield train(model, optimizer, tokens())
        if step % 4 == 0:
            gc.collect()


def keep_checkpoint(state, folder):
    torch.save(state, os.path.join(folder, "state.pt"))


def saving_too_often(is_fixed):
    model, averages = Transformer(), torch.randn(12 << 20)
    optimizer = adamw(model)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(STEPS):
            yield train(model, optimizer, tokens())
            if step % 3 == 0 and not is_fixed:
                keep_checkpoint([model.state_dict(), averages], folder)


def anomaly_detection_left_on(is_fixed):
    torch.autograd.set_detect_anomaly(not is_fixed)
    model = Transformer(width=32, depth=6)
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens(length=16))


def optimizer_not_fused(is_fixed):
    model = Transformer(width=256, depth=4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_fixed)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens(batch=1, length=8))


def smoothed_loss(logits):
    return logits.log_softmax(-1).mean().neg()


def recompiling_for_each_length(is_fixed):
    torch._dynamo.config.recompile_limit = 1000
    model, criterion = Transformer(), torch.compile(smoothed_loss, backend="aot_eager", dynamic=is_fixed)
    optimizer = adamw(model)
    for step in range(STEPS):
        criterion(model(tokens(length=56 + step // 3))).backward()
        optimizer.step()
        yield optimizer.zero_grad()


def summarise_history(history):
    return statistics.pstdev(history)


def history_that_grows(is_fixed):
    model, history = Transformer(), []
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
        history += torch.rand(2000).tolist()
        summarise_history(history[-2000:] if is_fixed else history)


def poll_for_work(stop):
    while not stop.is_set():
        sum(range(20_000))
        if stop.wait(0.00001):
            return


def busy_thread(is_fixed):
    model, stop = Transformer(), threading.Event()
    optimizer = adamw(model)
    if not is_fixed:
        threading.Thread(target=poll_for_work, args=(stop,), daemon=True).start()
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
    stop.set()


def decode_image(index):
    hashlib.pbkdf2_hmac("sha256", b"image", b"salt", 2500)
    return torch.randn(3, 32, 32), index % 10


class Images(torch.utils.data.Dataset):
    def __init__(self, count, is_slow):
        self.count, self.is_slow = count, is_slow

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return decode_image(index) if self.is_slow else (torch.randn(3, 32, 32), index % 10)


def classify(model, optimizer, images, labels):
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def loading_without_workers(is_fixed):
    model = convolutional()
    optimizer = adamw(model)
    for batch in DataLoader(Images(32 * STEPS, is_slow=True), 32, num_workers=int(is_fixed)):
        yield classify(model, optimizer, *batch)


def open_dataset(_worker):
    time.sleep(0.1)


def workers_that_restart(is_fixed):
    model, images = convolutional(), Images(32 * 6, is_slow=False)
    optimizer = adamw(model)
    loader = DataLoader(images, 32, num_workers=1, persistent_workers=is_fixed, worker_init_fn=open_dataset)
    for _ in range(STEPS // 6):
        for batch in loader:
            yield classify(model, optimizer, *batch)


@torch.no_grad()
def validate(model, loader):
    model.eval()
    correct = sum((model(images).argmax(1) == labels).sum() for images, labels in loader)
    model.train()
    return correct


def validating_too_often(is_fixed):
    model = convolutional()
    optimizer = adamw(model)
    held_out = DataLoader(TensorDataset(torch.randn(256, 3, 32, 32), torch.randint(10, (256,))), 64)
    for step, batch in enumerate(DataLoader(Images(32 * STEPS, is_slow=False), 32)):
        yield classify(model, optimizer, *batch)
        if step % 4 == 0 and not is_fixed:
            validate(model, held_out)


def accumulating_without_no_sync(is_fixed):
    model = DistributedDataParallel(Transformer(width=256))
    optimizer = adamw(model)
    for _ in range(STEPS):
        for left in reversed(range(4)):
            batch = tokens(batch=1, length=16)
            with model.no_sync() if is_fixed and left else contextlib.nullcontext():
                next_token_loss(model(batch), batch).backward()
        optimizer.step()
        yield optimizer.zero_grad()


def reduce_metrics(metrics):
    for metric in metrics:
        dist.all_reduce(metric)


def reducing_each_metric(is_fixed):
    model = DistributedDataParallel(Transformer())
    optimizer = adamw(model)
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())
        metrics = torch.rand(150, 1)
        reduce_metrics([metrics] if is_fixed else metrics.unbind())


def sharded(model, units):
    for unit in [*units, model]:
        fully_shard(unit)
    return model, adamw(model)


def sharding_each_layer(is_fixed):
    blocks = [nn.Sequential(*(nn.Linear(96, 96) for _ in range(4))) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 96), *blocks, nn.Linear(96, VOCABULARY))
    model, optimizer = sharded(model, blocks if is_fixed else [layer for block in blocks for layer in block])
    for _ in range(STEPS):
        yield train(model, optimizer, tokens())


def sharded_accumulation_that_syncs(is_fixed):
    model = Transformer(width=256)
    model, optimizer = sharded(model, model.blocks)
    model.set_reshard_after_backward(False)
    for _ in range(STEPS):
        for left in reversed(range(4)):
            model.set_requires_gradient_sync(not (is_fixed and left))
            batch = tokens(batch=1, length=16)
            next_token_loss(model(batch), batch).backward()
        optimizer.step()
        yield optimizer.zero_grad()


def run_trainer(collate, after_step):
    import transformers

    ends = []

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            after_step(model)
            ends.append(time.perf_counter())

    shape = {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        settings = transformers.TrainingArguments(folder, max_steps=STEPS, **quiet)
        samples = [{"input_ids": row} for row in tokens(batch=8 * STEPS)]
        transformers.Trainer(model, settings, collate, samples, callbacks=[Callback()]).train()
    return ends


def stack(samples):
    batch = torch.stack([sample["input_ids"] for sample in samples])
    return {"input_ids": batch, "labels": batch}


def trainer_that_tokenises(is_fixed):
    def collate(samples):
        tokenise("the quick brown fox " * 5000)
        return stack(samples)

    return run_trainer(stack if is_fixed else collate, lambda _: None)


def describe_embedding(model):
    return json.dumps(model.lm_head.weight.tolist())


def trainer_with_a_slow_callback(is_fixed):
    return run_trainer(stack, (lambda _: None) if is_fixed else describe_embedding)


def run(job, is_fixed, folder):
    """When each step ended. With no folder, the job is not recorded."""
    warnings.simplefilter("ignore")
    # Loader workers start as in a user's script, and not as this process was started.
    multiprocessing.set_start_method("fork", force=True)
    if dist.is_initialized():
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
    gc.freeze()
    with marey.record(folder) if folder else contextlib.nullcontext():
        steps = job(is_fixed)
        # A Trainer has its own loop, and gives the times at which its steps ended.
        return steps if isinstance(steps, list) else [time.perf_counter() for _ in steps]
