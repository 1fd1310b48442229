"""DETR and RT-DETR under `float16=True`, beside transformers' own modules in PyTorch. It needs an NVIDIA GPU.

The weights are random, and aclflow runs an ONNX export of the same module. PyTorch runs in float16 and
channels last, with batch norm folded and fused attention, as a CUDA graph. Both read an input that is on the GPU.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from matrix_units import on_device, pytorch_rate
from streams import from_a_multiple, rate, warm_up
from torch_models import captured

from aclflow import Graph, Model
from aclflow import nodes as n

sys.modules["kernels"] = None  # transformers would take this project's folder for the package of that name

SIZES = {"detr": (750, 1333), "rtdetr": (640, 640)}  # DETR's is that of a 16:9 frame
TOLERANCE = 0.03  # of the largest value


def build(name, attention):
    """Returns the ResNet-50 form of a model, with batch norms that keep its activations within float16."""
    import transformers

    from aclflow.hub.exporter.modules import Wrapper

    torch.manual_seed(0)
    attention = {"": attention, "backbone_config": "eager"}
    if name == "detr":
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        config = transformers.DetrConfig(
            backbone_config=backbone, num_labels=91, attn_implementation=attention
        )
        model = transformers.DetrForObjectDetection(config)
    else:
        config = transformers.RTDetrConfig(
            num_labels=80, attn_implementation=attention, disable_custom_kernels=True
        )
        model = transformers.RTDetrForObjectDetection(config)

    def normalise(layer, inputs):
        # Centring would make a deep random network chaotic, so that no two roundings of it agree.
        layer.running_var.fill_(inputs[0].square().mean())
        layer.weight.fill_(1)

    module = Wrapper(model, ("logits", "pred_boxes"))
    hooks = [
        each.register_forward_pre_hook(normalise) for each in model.modules() if hasattr(each, "running_var")
    ]
    module(torch.rand(1, 3, 320, 320))
    for hook in hooks:
        hook.remove()
    return module


def exported(name, folder):
    if not (path := folder / f"{name}.onnx").exists():
        module, example = build(name, "eager"), torch.rand(1, 3, *SIZES[name])
        torch.onnx.export(module, example, path, output_names=module.names, opset_version=17, dynamo=False)
    return path


def graphed(name, batch):
    """Returns the CUDA graph, the input that it reads, and its logits."""
    module = build(name, "sdpa").to("cuda", torch.float16, memory_format=torch.channels_last)
    given = torch.rand(batch, 3, *SIZES[name]).to("cuda", torch.float16, memory_format=torch.channels_last)
    frozen = torch.jit.freeze(torch.jit.trace(module, given, strict=False, check_trace=False))
    graph, outputs = captured(lambda: frozen(given))
    graph.module = frozen  # The graph holds only the addresses of the weights.
    return graph, given, outputs["logits"]


def compare(name, model, batch, options):
    pictures = np.random.default_rng(0).random((2, 1, 3, *SIZES[name]), np.float32)
    (peer, given, logits), expected = graphed(name, batch), []
    for picture in pictures:
        given.copy_(torch.from_numpy(picture))
        peer.replay()
        # RT-DETR's queries are chosen by a top-k, whose order differs between near ties. Their mean does not.
        expected.append(logits[:1].float().mean(1).cpu().numpy())

    inputs = [on_device(each, options.device) for each in pictures]
    output = n.onnx(model, n.frames(lambda: itertools.cycle(inputs)), float16=True)["logits"]
    graph = Graph(summary=n.nn.reduce(output, "mean", axis=1))
    with graph.run(options.device, depth=1 if batch == 1 else None, strict=True) as run:
        warm_up(run, batch)
        ours, theirs, tolerance = [], [], TOLERANCE * np.abs(expected).max()
        for _ in range(options.rounds):
            in_step = from_a_multiple(run, len(inputs))
            ours.append(rate((frame["summary"] for frame in in_step), expected, tolerance, options.seconds))
            theirs.append(pytorch_rate(peer, batch, options.seconds))
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{name:6} batch {batch:2}: aclflow {statistics.median(ours):7,.0f} images/s, "
        f"PyTorch {statistics.median(theirs):7,.0f}, ratio {ratio:.2f}",
        flush=True,
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 32], choices=[1, 32])
    parser.add_argument("--folder", type=Path, help="where to keep the exported models")
    parser.add_argument("--device", default="cl")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            model = Model(exported(name, options.folder or Path(folder)))
            for batch in options.batches:
                compare(name, model, batch, options)


if __name__ == "__main__":
    main()
