"""Feature distillation: a small student learns to match the third stage of a pretrained teacher."""

import timm
import torch
from torch import nn

import fxhooks

torch.manual_seed(0)
# The extractor stops after layer3, so the teacher's last stage is neither run nor held.
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
teacher = fxhooks.create_feature_extractor(resnet, {"layer3": "hint"})


def stage(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


student = nn.Sequential()
student.body = nn.Sequential(stage(3, 16, 4), stage(16, 32, 2), stage(32, 64, 2))
student.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
student = fxhooks.symbolic_trace(student)
regressor = nn.Conv2d(64, 256, 1)
optimizer = torch.optim.Adam([*student.parameters(), *regressor.parameters()], lr=0.01)

losses = []
with fxhooks.ForwardHookManager("cpu") as manager:
    manager.add_hook(student, "body", requires_input=False)
    for _ in range(30):
        images = torch.randn(8, 3, 64, 64)  # put your data loader here
        with torch.no_grad():
            hint = teacher(images)["hint"]
        student(images)
        loss = nn.functional.mse_loss(regressor(manager.pop_io_dict()["body"]["output"]), hint)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

print(f"hint loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")
assert losses[-1] < losses[0]
