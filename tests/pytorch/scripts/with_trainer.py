"""Trains a tiny ResNet with Hugging Face's Trainer, and writes its figures to result.json."""

import json
from pathlib import Path

import torch
import transformers

on_gpu = torch.cuda.is_available()
torch.backends.cudnn.deterministic = True
arguments = transformers.TrainingArguments(
    "checkpoints",
    use_cpu=not on_gpu,
    num_train_epochs=3,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=4,
    optim="sgd",
    learning_rate=0.5,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    dataloader_num_workers=1,
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    report_to="none",
)

transformers.set_seed(0)
labels = torch.arange(85) % 3
images = torch.randn(85, 3, 16, 16) + torch.eye(3)[labels, :, None, None]
examples = [{"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True)]
config = transformers.ResNetConfig(
    embedding_size=7, hidden_sizes=[7], depths=[1], layer_type="basic", num_labels=3
)


def accuracy(outputs):
    return {"accuracy": float((outputs.predictions.argmax(-1) == outputs.label_ids).mean())}


def new_trainer():
    model = transformers.ResNetForImageClassification(config)
    return transformers.Trainer(
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) if on_gpu else model,
        arguments,
        train_dataset=examples[:64],
        eval_dataset=examples[64:],  # The ranks cannot split these evenly.
        compute_metrics=accuracy,
    )


trainer = new_trainer()
trainer.train()
history = trainer.state.log_history
restored = new_trainer()
restored.train(resume_from_checkpoint="checkpoints/checkpoint-8")  # Before the last epoch.

result = {
    "losses": [entry["loss"] for entry in history if "loss" in entry],
    "eval_losses": [entry["eval_loss"] for entry in history if "eval_loss" in entry],
    "accuracies": [entry["eval_accuracy"] for entry in history if "eval_loss" in entry],
    "restored_loss": restored.evaluate()["eval_loss"],
    "backend": torch.distributed.get_backend(),
    "ranks": arguments.world_size,
}
if trainer.is_world_process_zero():
    Path("result.json").write_text(json.dumps(result))
trainer.accelerator.wait_for_everyone()
torch.distributed.destroy_process_group()
