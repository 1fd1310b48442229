"""Run a PyTorch module on batches of frames from several cameras. It needs torch."""

import numpy as np
import torch

from aclflow import Graph
from aclflow import nodes as n

module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
infer = torch.inference_mode()(lambda tensors: module(torch.from_numpy(np.concatenate(tensors))))
cameras = n.merge({name: n.pattern(count=10) for name in ("door", "yard", "gate")})
with Graph(scores=n.map(infer, n.to_tensor(cameras), batch=8)).run() as run:
    for frame in run:
        print(frame.source, frame.index, frame["scores"])
