"""Small models of real architectures, with random weights, saved as their publishers would save them."""

import timm
import torch
import transformers as t

SMALL = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 20, "num_labels": 5}
SMALL |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VARYING = {"size": {"shortest_edge": 160, "longest_edge": 267}}
SQUARE = {"size": {"height": 128, "width": 128}}
BOXES = ["logits", "pred_boxes"]
FEATURES = ["last_hidden_state", "pooler_output"]


def resnet(**options):
    return {"backbone": "resnet18", **SMALL, **options}


def real_time():
    return {"decoder_layers": 2, "num_queries": 20, "num_labels": 5}


def rt_backbone():
    sizes = {"hidden_sizes": [16, 32, 64, 128], "depths": [1] * 4, "layer_type": "basic", "embedding_size": 16}
    return {
        "backbone_config": t.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4]),
        "encoder_in_channels": [32, 64, 128],
    }


def depth_anything():
    backbone = t.Dinov2Config(
        **VIT | {"num_hidden_layers": 4}, image_size=126, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    return {"backbone_config": backbone, "reassemble_hidden_size": 48}


def rf_detr():
    backbone = t.RfDetrConfig().backbone_config.to_dict() | {"hidden_size": 48, "num_attention_heads": 2}
    return {"backbone_config": backbone, "num_queries": 20, "num_labels": 5}


KEEP_ASPECT = {"size": {"height": 126, "width": 126}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
# For each: the model's class and its options, the image processor's and its, the outputs, and the input's size.
TRANSFORMERS = {
    "detr": ("DetrForObjectDetection", resnet, "Detr", VARYING, BOXES, None),
    "conditional-detr": ("ConditionalDetrForObjectDetection", resnet, "ConditionalDetr", VARYING, BOXES, None),
    "deformable-detr": ("DeformableDetrForObjectDetection", resnet, "DeformableDetr", VARYING, BOXES, None),
    "yolos": ("YolosForObjectDetection", lambda: VIT | {"image_size": [160, 256]}, "Yolos", VARYING, BOXES, None),
    "rt-detr": ("RTDetrForObjectDetection", lambda: real_time() | rt_backbone(), "RTDetr", SQUARE, BOXES, 128),
    "rt-detr-v2": ("RTDetrV2ForObjectDetection", lambda: real_time() | rt_backbone(), "RTDetr", SQUARE, BOXES, 128),
    "d-fine": ("DFineForObjectDetection", lambda: real_time() | rt_backbone(), "RTDetr", SQUARE, BOXES, 128),
    "rf-detr": ("RfDetrForObjectDetection", rf_detr, "RfDetr", {"size": {"height": 224, "width": 224}}, BOXES, 224),
    "convnext": ("ConvNextForImageClassification", lambda: {"depths": [1] * 4}, "ConvNext", {"size": {"shortest_edge": 96}}, ["logits"], 96),
    "swin": ("SwinForImageClassification", lambda: {"depths": [2, 2], "num_heads": [3, 6]}, "ViT", {}, ["logits"], 224),
    "dinov2": ("Dinov2Model", lambda: VIT | {"image_size": 518}, "Bit", {}, FEATURES, 224),
    "depth-anything": ("DepthAnythingForDepthEstimation", depth_anything, "DPT", KEEP_ASPECT, ["predicted_depth"], None),
    "segformer": ("SegformerForSemanticSegmentation", lambda: {"depths": [1] * 4}, "Segformer", SQUARE, ["logits"], 128),
}  # fmt: skip


def save_transformers(name, folder):
    """Saves a model, and returns it with its image processor."""
    model_name, options, processor_name, settings, *_ = TRANSFORMERS[name]
    torch.manual_seed(0)
    model_class = getattr(t, model_name)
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
    model(torch.randn(2, 3, *[TRANSFORMERS[name][-1] or 126] * 2))  # sets the statistics of those layers
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def save_timm(name, folder, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, **options).eval().requires_grad_(False)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model
