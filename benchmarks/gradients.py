"""Input gradients per second on random weights: the fused backend against autograd."""

import argparse

import timm
import torch
from harness import print_heading, print_row, time_call
from torch import nn

from mlat.commands.allocator import configure_allocator
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.selection import select_backend
from mlat.models.base import ModelCapabilities
from mlat.models.classifier import Classifier, freeze_model
from mlat.runtime.batching import choose_batch_size
from mlat.runtime.devices import choose_device
from mlat.runtime.parallel import count_workers, map_parallel
from mlat.runtime.precision import choose_gradient_precision

BACKBONES = {
    "resnet18": 224,
    "resnet101": 448,
    "inception_v3": 448,
    "tresnet_l": 448,
    "vit_base_patch16_224": 224,
    "convnext_tiny": 224,
    "mobilenetv3_large_100": 224,
    "resnet50": 384,
}


def measure_throughput(backend, images, worker_count):
    def compute_gradient(batch):
        logits, vjp = backend.linearize(batch)
        return vjp(torch.ones_like(logits)).sum().item()

    return (
        len(images)
        / time_call(
            lambda: list(map_parallel(compute_gradient, images.chunk(worker_count), worker_count))
        )[0]
    )


def measure_backbone(backbone, size, device):
    plain = freeze_model(
        Classifier(timm.create_model(backbone, num_classes=20), nn.Identity()), device
    )
    worker_count = count_workers(device)
    count = worker_count * choose_batch_size(None, (size, size), device, worker_count)
    images = torch.rand(count, 3, size, size, device=device)
    capabilities = ModelCapabilities(has_static_weights=True)
    cases = [(AutogradBackend(plain), images, 1)] + [
        (select_backend(plain, capabilities, images[:1], precision), images, worker_count)
        for precision in dict.fromkeys(["fp32", choose_gradient_precision("auto", device)])
    ]
    rounds = torch.tensor([[measure_throughput(*case) for case in cases] for _ in range(3)])
    baseline, fp32, default = rounds[1:].mean(0)[[0, 1, -1]].tolist()
    print_row(
        backbone, size, f"{baseline:.3g}", f"{fp32 / baseline:.1f}", f"{default / baseline:.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(BACKBONES), choices=list(BACKBONES))
    configure_allocator()
    print_heading("Backbone", "Pixels", "Plain, gradients/s", "Gain in fp32", "Gain by default")
    for backbone in parser.parse_args().only:
        measure_backbone(backbone, BACKBONES[backbone], choose_device("auto"))


if __name__ == "__main__":
    main()
