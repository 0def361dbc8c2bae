"""Exports a pretrained ResNet for feature_maps.cpp: python export_resnet.py resnet.pt2"""

import sys

import timm
import torch

import fxhooks

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
fxhooks.export(model, (torch.randn(1, 3, 224, 224),), sys.argv[1], where=["layer1", "layer4"])
