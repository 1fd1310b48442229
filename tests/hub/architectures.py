"""Small models of real architectures, with random weights, saved as their publishers would save them."""

import skimage.data
import timm
import torch
import transformers as t

SMALL = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 20, "num_labels": 5}
SMALL |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VARYING = {"size": {"shortest_edge": 160, "longest_edge": 267}}


def resnet(**options):
    return {"backbone": "resnet18", **SMALL, **options}


def real_time():
    sizes = {
        "hidden_sizes": [16, 32, 64, 128],
        "depths": [1] * 4,
        "layer_type": "basic",
        "embedding_size": 16,
    }
    return {
        "backbone_config": t.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4]),
        "encoder_in_channels": [32, 64, 128],
        "decoder_layers": 2,
        "num_queries": 20,
        "num_labels": 5,
    }


def depth_anything():
    backbone = t.Dinov2Config(
        **VIT | {"num_hidden_layers": 4},
        image_size=126,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    return {"backbone_config": backbone, "reassemble_hidden_size": 48}


def rf_detr():
    backbone = t.RfDetrConfig().backbone_config.to_dict() | {"hidden_size": 48, "num_attention_heads": 2}
    return {"backbone_config": backbone, "num_queries": 20, "num_labels": 5}


def square(side):
    return {"size": {"height": side, "width": side}}


KEEP_ASPECT = square(126) | {"keep_aspect_ratio": True, "ensure_multiple_of": 14}
# For each class of model: its options, the name of its image processor, and that one's options.
TRANSFORMERS = {
    "DetrForObjectDetection": (resnet, "Detr", VARYING),
    "ConditionalDetrForObjectDetection": (resnet, "ConditionalDetr", VARYING),
    "DeformableDetrForObjectDetection": (resnet, "DeformableDetr", VARYING),
    "YolosForObjectDetection": (lambda: VIT | {"image_size": [160, 256]}, "Yolos", VARYING),
    "RTDetrForObjectDetection": (real_time, "RTDetr", square(128)),
    "RTDetrV2ForObjectDetection": (real_time, "RTDetr", square(128)),
    "DFineForObjectDetection": (real_time, "RTDetr", square(128)),
    "RfDetrForObjectDetection": (rf_detr, "RfDetr", square(224)),
    "ConvNextForImageClassification": (
        lambda: {"depths": [1] * 4},
        "ConvNext",
        {"size": {"shortest_edge": 96}},
    ),
    "SwinForImageClassification": (lambda: {"depths": [2, 2], "num_heads": [3, 6]}, "ViT", {}),
    "Dinov2Model": (lambda: VIT | {"image_size": 518}, "Bit", {}),
    "DepthAnythingForDepthEstimation": (depth_anything, "DPT", KEEP_ASPECT),
    "SegformerForSemanticSegmentation": (lambda: {"depths": [1] * 4}, "Segformer", square(128)),
}


def save_transformers(name, folder):
    """Saves a model, and returns it with its image processor."""
    options, processor_name, settings = TRANSFORMERS[name]
    torch.manual_seed(0)
    model_class = getattr(t, name)
    options = options()
    if backbone := options.pop("backbone", None):
        options["backbone_config"] = t.TimmBackboneConfig(backbone=backbone, out_indices=[2, 3, 4])
    model = model_class(model_class.config_class(**options)).eval().requires_grad_(False)
    for weights in model.parameters():  # many start as zeros, which would hide whole branches
        weights += torch.randn_like(weights) * 0.02
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    processor = getattr(t, f"{processor_name}ImageProcessor")(**settings)
    pictures = [skimage.data.coffee(), skimage.data.coffee()[::-1].copy()]
    model(processor(images=pictures, return_tensors="pt")["pixel_values"])  # sets those layers' statistics
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def save_timm(name, folder, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, **options).eval().requires_grad_(False)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model
