"""A narrow ViT learns a wider one's residual stream and attention, in torchdistill's own trainer.

torchdistill's config names modules, and neither value is a module's output. add_hook_points gives
each a module, at the path that is its name. Nothing is traced.
"""

import torch
from einops import rearrange
from einops.layers.torch import Rearrange, Reduce
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import TensorDataset
from torchdistill.core.distillation import DistillationBox

import fxhooks


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 3 * 32))
        self.mlp = nn.Sequential(
            nn.LayerNorm(32), nn.Linear(32, hidden), nn.GELU(), nn.Linear(hidden, 32)
        )

    def forward(self, x):
        q, k, v = rearrange(self.qkv(x), "b n (three h d) -> three b h n d", three=3, h=4)
        x = x + rearrange(scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)")  # "add"
        return x + self.mlp(x)


def vit(depth, hidden):
    model = nn.Sequential()
    model.patches = Rearrange("b c (h p) (w q) -> b (h w) (c p q)", p=4, q=4)
    model.embed = nn.Linear(3 * 4 * 4, 32)
    model.blocks = nn.Sequential(*(Block(hidden) for _ in range(depth)))
    model.head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.Linear(32, 3))
    return model


# Put your data and your teacher here. This one learns which color channel is the brightest.
torch.manual_seed(0)
images = torch.randn(256, 3, 16, 16) + torch.rand(256, 3, 1, 1)
labels = images.mean((2, 3)).argmax(1)
teacher, student = vit(depth=4, hidden=128), vit(depth=2, hidden=32)
optimizer = torch.optim.Adam(teacher.parameters(), lr=0.003)
for batch in torch.randint(256, (30, 32)):
    optimizer.zero_grad()
    cross_entropy(teacher(images[batch]), labels[batch]).backward()
    optimizer.step()

teacher_values = ["blocks.3.add", "blocks.3.attention_weights"]
student_values = ["blocks.1.add", "blocks.1.attention_weights"]
fxhooks.add_hook_points(teacher, teacher_values)
fxhooks.add_hook_points(student, student_values)


def squared_error(student_path, teacher_path, weight):
    sides = {
        "input": {"is_from_teacher": False, "module_path": student_path, "io": "output"},
        "target": {"is_from_teacher": True, "module_path": teacher_path, "io": "output"},
    }
    return {
        "criterion": {"key": "MSELoss", "kwargs": {}},
        "criterion_wrapper": {"key": "SimpleLossWrapper", "kwargs": sides},
        "weight": weight,
    }


terms = {
    "logits": squared_error(".", ".", 1.0),
    "stream": squared_error(student_values[0], teacher_values[0], 1.0),
    "attention": squared_error(student_values[1], teacher_values[1], 100.0),
}
config = {
    "num_epochs": 5,
    "train_data_loader": {
        "dataset_id": "train",
        "sampler": {"class_or_func": torch.utils.data.RandomSampler, "kwargs": {}},
        "kwargs": {"batch_size": 32},
    },
    "teacher": {
        "forward_proc": "forward_batch_only",
        "forward_hook": {"output": teacher_values},
        "requires_grad": False,
    },
    "student": {"forward_proc": "forward_batch_only", "forward_hook": {"output": student_values}},
    "optimizer": {"key": "Adam", "kwargs": {"lr": 0.01}},
    "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": terms}},
}
datasets = {"train": TensorDataset(images, labels)}
box = DistillationBox(teacher, student, datasets, config, torch.device("cpu"), None, False, 1)

losses = []
for epoch in range(box.num_epochs):
    box.pre_epoch_process(epoch=epoch)
    for batch, targets, extra in box.train_data_loader:
        loss = box.forward_process(batch, targets, extra)
        box.post_forward_process(loss=loss)
        losses.append(loss.item())
    box.post_epoch_process()

print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")
assert losses[-1] < losses[0] / 2
