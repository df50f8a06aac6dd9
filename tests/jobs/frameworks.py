"""Trains six steps under a framework, then resumes from step 4 in another process and trains up to step 8."""

import multiprocessing
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import marey

framework, folder = sys.argv[1:]
ACCUMULATION = 2
DATA = [{"inputs": torch.randn(4), "labels": torch.randn(1)} for _ in range(64)]
# A recording's figures lag by half a second, and the trackers are to get some.
PAUSE_SECONDS = 0.06

if framework == "transformers":
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, inputs, labels):
            time.sleep(PAUSE_SECONDS)
            return {"loss": (super().forward(inputs) - labels).square().mean()}

    def train(steps, resumes):
        every = {"save_steps": 4, "eval_steps": 3, "eval_strategy": "steps"}
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": ACCUMULATION, "max_steps": steps}
        arguments = TrainingArguments(
            folder, use_cpu=True, report_to="tensorboard", logging_steps=1, disable_tqdm=True, **every, **sizes
        )
        trainer = Trainer(Model(4, 1), arguments, train_dataset=DATA, eval_dataset=DATA[:8])
        marey.log_to(trainer)
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-4" if resumes else None)

else:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            time.sleep(PAUSE_SECONDS)
            return (self.layer(batch["inputs"]) - batch["labels"]).square().mean()

        def validation_step(self, batch):
            return self.training_step(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(steps, resumes):
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
        quiet = {"enable_progress_bar": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
        every = {"accumulate_grad_batches": ACCUMULATION, "val_check_interval": 3 * ACCUMULATION}
        logging = {"logger": TensorBoardLogger(folder), "log_every_n_steps": 1}
        trainer = lightning.Trainer(max_steps=steps, callbacks=[saving], **every, **quiet, **logging)
        marey.log_to(trainer)
        checkpoint = f"{folder}/step=4.ckpt" if resumes else None
        trainer.fit(Model(), DataLoader(DATA, 2), DataLoader(DATA[:8], 2), ckpt_path=checkpoint)


for phase in (6, False), (8, True):
    process = multiprocessing.get_context("fork").Process(target=train, args=phase)
    process.start()
    process.join()
    assert process.exitcode == 0
