"""Trains a tiny classifier with Accelerate, and writes its figures to result.json."""

import json
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

on_gpu = torch.cuda.is_available()
accelerator = Accelerator(cpu=not on_gpu, gradient_accumulation_steps=2)

set_seed(0)
labels = torch.arange(85) % 3
features = torch.randn(85, 3) + 3 * torch.eye(3)[labels]
model = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))
if on_gpu:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
model, optimizer, training, evaluation = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
    DataLoader(TensorDataset(features[:64], labels[:64]), batch_size=8, shuffle=True),
    DataLoader(TensorDataset(features[64:], labels[64:]), batch_size=4),  # An uneven split.
)


def train():
    model.train()
    for x, y in training:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        yield accelerator.reduce(loss.detach(), "mean").item()


@torch.no_grad()
def evaluate():
    model.eval()
    batches = [accelerator.gather_for_metrics((model(x), y)) for x, y in evaluation]
    logits, y = map(torch.cat, zip(*batches, strict=True))
    accuracy = (logits.argmax(-1) == y).float().mean()
    return nn.functional.cross_entropy(logits, y).item(), accuracy.item()


result = {"losses": [], "eval_losses": [], "accuracies": []}
for _ in range(3):
    result["losses"] += train()
    loss, accuracy = evaluate()
    result["eval_losses"].append(loss)
    result["accuracies"].append(accuracy)

(folder,) = broadcast_object_list([f"checkpoint-of-rank-{accelerator.process_index}"])
accelerator.save_state(folder)
accelerator.wait_for_everyone()
list(train())  # The checkpoint must undo this.
accelerator.load_state(folder)

result["restored_loss"] = evaluate()[0]
result["backend"] = torch.distributed.get_backend()
result["ranks"] = accelerator.num_processes
if accelerator.is_main_process:
    Path("result.json").write_text(json.dumps(result))
accelerator.wait_for_everyone()
accelerator.end_training()
