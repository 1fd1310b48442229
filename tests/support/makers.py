"""Builds real architectures with random weights, using their makers' packages, and compares boxes with theirs."""

import cv2
import numpy as np
import pytest
import skimage.data

SIDE = 320
PICTURES = [
    cv2.resize(skimage.data.coffee(), (640, 480)),
    cv2.resize(skimage.data.chelsea(), (960, 540)),
    cv2.resize(skimage.data.astronaut(), (333, 500)),
]


def calibrate(model, run, scorers, share=0.0005):
    """Gives a model's random weights activations of a useful size, and leaves it ready for inference.

    `run` runs it on some pictures. Of the logits of each layer whose name has `scorers` in it, `share` end up above 0.
    """
    import torch

    def normalise(layer, inputs):
        layer.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        layer.running_var.copy_(inputs[0].var((0, 2, 3)) + inputs[0].var() / 10)
        layer.weight.fill_(0.5)

    def spread(layer, inputs):
        layer.bias.zero_()
        logits = layer.forward(inputs[0])
        classes = 1 if isinstance(layer, torch.nn.Conv2d) else logits.ndim - 1
        others = [axis for axis in range(logits.ndim) if axis != classes]
        centred = logits - logits.mean(others, keepdim=True)
        layer.weight *= (gain := 1.5 / centred.std())
        layer.bias -= (logits.mean(others) + float(np.quantile(centred, 1 - share))) * gain

    hooks, layers = [], dict(model.named_modules())
    for name, layer in layers.items():
        is_weighted = isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
        last_of_parent = list(layers[name.rpartition(".")[0]].children())[-1:]
        is_in_list = not isinstance(layers[name.rpartition(".")[0]], torch.nn.Sequential)
        if hasattr(layer, "running_var"):
            hooks.append(layer.register_forward_pre_hook(normalise))
        elif (
            is_weighted
            and scorers in name
            and layer.bias is not None
            and (is_in_list or [layer] == last_of_parent)
        ):
            hooks.append(layer.register_forward_pre_hook(spread))
        elif is_weighted and not layer.weight.any():  # those that refine boxes start as zeros
            layer.weight.normal_(0, 0.02)
    model.eval()
    run()
    for hook in hooks:
        hook.remove()


def ultralytics_export(name, folder, nms=None):
    """Returns the path of an exported model, and Ultralytics' results from that file for each of `PICTURES`."""
    with pytest.MonkeyPatch.context() as patch:
        for key, value in {
            "YOLO_OFFLINE": "1",
            "YOLO_AUTOINSTALL": "false",
            "YOLO_CONFIG_DIR": folder,
        }.items():
            patch.setenv(key, str(value))
        patch.chdir(folder)
        torch, ultralytics = pytest.importorskip("torch"), pytest.importorskip("ultralytics")
        torch.manual_seed(0)
        kind = ultralytics.RTDETR if "detr" in name else ultralytics.YOLO
        model = kind(f"{name}.yaml")
        fitting = ultralytics.data.augment.LetterBox((SIDE, SIDE), scale_fill="detr" in name)
        batch = torch.tensor(np.stack([fitting(image=each) for each in PICTURES])).permute(0, 3, 1, 2) / 255
        head = model.model.model[-1]
        with torch.no_grad():
            share = 0.0005 if "detr" in name else 0.01 / head.nc
            scorers = "score_head" if "detr" in name else "cv3."
            for part, layer in head.named_modules():
                if "cv2." in part or "cv4." in part:
                    for last in [layer] * isinstance(layer, torch.nn.Conv2d):
                        last.weight *= 8 if last.bias is not None else 1
            calibrate(model.model, lambda: model.model(batch), scorers, share)
        limits = {"conf": 0.3, "iou": 0.45, "imgsz": SIDE, "verbose": False}
        path = folder / model.export(format="onnx", simplify=False, nms=nms, **limits)
        predictor = kind(path) if "detr" in name else kind(path, task=model.task)
        return path, [predictor(each[..., ::-1].copy(), retina_masks=True, **limits)[0] for each in PICTURES]


def assert_same_boxes(boxes, theirs, picture, pixels=0.05, score=0.001):
    """Checks `DETECTION`s against rows of corners, a score and a class, and returns their number.

    Those rows are first cut to the picture, as aclflow's are, and left out if nothing of them remains.
    """
    theirs = np.array(theirs, float)
    theirs[:, :4] = theirs[:, :4].clip(0, picture.shape[1::-1] * 2)
    theirs = theirs[(theirs[:, 2:4] > theirs[:, :2]).all(1)]
    x, y = boxes["x"], boxes["y"]
    ours = np.column_stack(
        [x, y, x + boxes["width"], y + boxes["height"], boxes["score"], boxes["idx_class"]]
    )
    assert len(ours) == len(theirs), (len(ours), len(theirs))
    matches = [(abs(ours - row) * (1, 1, 1, 1, 10, 1000)).max(1).argmin() for row in theirs]
    print(len(theirs), abs(ours[matches] - theirs).max(0, initial=0))
    np.testing.assert_allclose(ours[matches, :4], theirs[:, :4], atol=pixels)
    np.testing.assert_allclose(ours[matches, 4:], theirs[:, 4:], atol=score)
    return len(theirs)
