"""The pipelines agree with the post-processing of each model's makers.

These tests need torch, transformers, timm, ultralytics, rfdetr and yolox, so they are not run in CI. A family whose
weights cannot be had here is exported with random ones, which are scaled so that a few boxes pass the threshold.
"""

import json
import sys

import av
import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image

from aclflow import DETECTION, Graph, Model, pipelines
from aclflow import nodes as n
from tests.support import finish
from tests.support.makers import PICTURES, SIDE, assert_same_boxes, calibrate, ultralytics_export

pytestmark = pytest.mark.heavy
CAT = skimage.data.chelsea()


@pytest.fixture(scope="module", autouse=True)
def torch():
    torch = pytest.importorskip("torch")
    # transformers would take this project's folder of kernels for the package of that name.
    sys.modules["kernels"] = None
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(params=["auto", "cpu", "cl", "gles"])
def where(request):
    """The options of a run: ONNX Runtime where there is no GPU, or aclflow's layers on one device."""
    return {"device": request.param, "strict": request.param != "auto"}


def results(pipeline, pictures, model, where, **settings):
    streams = pipeline(n.frames(pictures), model, **settings)
    del streams["video"]
    return finish(Graph(**streams), **where)[0]


def frame_of(path, number):
    with av.open(str(path)) as video:
        return next(e for k, e in enumerate(video.decode(video=0)) if k == number).to_ndarray(format="rgb24")


def transformers_boxes(model, processor, picture, threshold):
    outputs = model(**processor(images=picture, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, threshold, [picture.shape[:2]])
    return np.column_stack([found["boxes"], found["scores"], found["labels"]])


@pytest.fixture(scope="module")
def real_detr(transformers, data):
    name = "facebook/detr-resnet-50"
    people = frame_of(data / "video" / "one-by-one-person-detection.mp4", 100)
    pictures = [CAT, people, frame_of(data / "video" / "car-detection.mp4", 200)]
    backbone = {"model_type": "timm_backbone", "backbone": "resnet50", "out_indices": [1, 2, 3, 4]}
    stated = transformers.DetrConfig.get_config_dict(name)[0]
    config = transformers.DetrConfig.from_dict(stated | {"backbone": None, "backbone_config": backbone})
    model = transformers.DetrForObjectDetection.from_pretrained(name, config=config, use_kernels=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return (
        Model(f"hf://{name}"),
        pictures,
        [transformers_boxes(model, processor, each, 0.7) for each in pictures],
    )


def test_detr_finds_the_cat_the_people_and_the_cars(real_detr, where):
    model, pictures, wanted = real_detr
    count = len(pictures) if where["device"] in ("auto", "cl") else 1
    frames = results(pipelines.detect, pictures[:count], model, where, threshold=0.7)
    for frame, picture, theirs, kind in zip(frames, pictures, wanted, (17, 1, 3), strict=False):
        assert kind in frame["boxes"]["idx_class"]
        assert_same_boxes(frame["boxes"], theirs, picture, pixels=0.1, score=0.005)


def test_vit_gives_its_reference_score(transformers, where):
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name, use_kernels=False)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images=CAT, return_tensors="pt")
    chances = model(**inputs).logits.softmax(1)[0].numpy()
    [frame] = results(pipelines.classify, [CAT], f"hf://{name}", where)
    print(frame["scores"][0], chances.max())
    assert (frame["labels"][0], frame["classes"][0]) == ("Egyptian cat", chances.argmax())
    assert frame["scores"][0] == pytest.approx(chances.max(), abs=0.002)


def test_dinov2s_embeddings_agree(transformers, where):
    name = "facebook/dinov2-small"
    model = transformers.AutoModel.from_pretrained(name, use_kernels=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def cosines(ours, pictures, **options):
        inputs = processor(images=[Image.fromarray(e) for e in pictures], return_tensors="pt", **options)
        theirs = model(**inputs).pooler_output.numpy()
        print(found := (ours * theirs).sum(1) / np.linalg.norm(theirs, axis=1))
        return found

    pictures = [CAT, cv2.resize(skimage.data.astronaut(), (1920, 1080)), skimage.data.coffee()]
    frames = results(pipelines.embed, pictures, f"hf://{name}", where, normalize=True)
    assert cosines(np.stack([frame["embedding"] for frame in frames]), pictures).min() > 0.999

    places = [(100, 50, 200, 180), (20, 100, 90, 150), (300, 0, 150, 224)]
    found = np.array([(*each, 0, 1, -1) for each in places], DETECTION)
    image = n.input("image")
    streams = pipelines.embed(image, f"hf://{name}", boxes=n.input("boxes"), normalize=True)
    ours = Graph(rows=streams["embedding"]).apply(image=CAT, boxes=found, **where)["rows"]
    parts = [cv2.resize(CAT[y : y + h, x : x + w], (224, 224)) for x, y, w, h in places]
    assert cosines(ours, parts, do_resize=False, do_center_crop=False).min() > 0.999


@pytest.fixture(scope="module", params=["RTDetr", "RTDetrV2", "DFine", "RfDetr"])
def random_detr(request, torch, transformers, tmp_path_factory):
    """A model of one fixed size, and transformers' boxes. `tests/hub` has aclflow's exports."""
    from aclflow.hub.exporter.modules import Wrapper
    from aclflow.hub.exporter.patches import keep_sizes_symbolic

    torch.manual_seed(0)
    family, side, folder = request.param, 320, tmp_path_factory.mktemp("detr")
    config = getattr(transformers, f"{family}Config")(num_labels=80, attn_implementation="eager")
    model = getattr(transformers, f"{family}ForObjectDetection")(config)
    kind = transformers.RfDetrImageProcessor if family == "RfDetr" else transformers.RTDetrImageProcessor
    side = 336 if family == "RfDetr" else side
    processor = kind(size={"height": side, "width": side}, do_pad=False)
    # Random weights magnify a difference of one level, so the pictures need no resizing.
    pictures = [cv2.resize(each, (side, side)) for each in PICTURES]
    batch = processor(images=pictures, return_tensors="pt")["pixel_values"]
    calibrate(model, lambda: model(batch).logits, "class_embed")
    for part in (config, processor):
        part.save_pretrained(folder)
    names = ["logits", "pred_boxes"]
    keep_sizes_symbolic()
    options = {"output_names": names, "dynamo": family == "RfDetr"}  # tracing cannot export its resizing
    torch.onnx.export(Wrapper(model, names), (batch[:1],), folder / "model.onnx", **options)
    return (
        Model(folder / "model.onnx"),
        pictures,
        [transformers_boxes(model, processor, e, 0.5) for e in pictures],
    )


def test_detrs_successors_agree_with_transformers(random_detr, where):
    model, pictures, wanted = random_detr
    count = len(pictures) if where["device"] != "gles" else 1
    for frame, picture, theirs in zip(
        results(pipelines.detect, pictures[:count], model, where), pictures, wanted, strict=False
    ):
        assert_same_boxes(frame["boxes"], theirs, picture, pixels=0.1, score=0.005)
    assert sum(map(len, wanted)) > 10


@pytest.fixture(scope="module")
def rfdetr_export(torch, tmp_path_factory):
    rfdetr = pytest.importorskip("rfdetr")
    torch.manual_seed(0)
    model = rfdetr.RFDETRNano(pretrain_weights=None, device="cpu")
    network, side = model.model.model, model.model.resolution
    pictures = [cv2.resize(each, (side, side)) for each in PICTURES]
    batch = (torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    calibrate(network, lambda: network(batch)["pred_logits"], "class_embed")
    found = [model.predict(each, threshold=0.5) for each in pictures]
    path = model.export(str(tmp_path_factory.mktemp("rfdetr")), verbose=False)
    return Model(path), pictures, [np.column_stack([e.xyxy, e.confidence, e.class_id]) for e in found]


def test_rfdetrs_own_export_agrees_with_its_predictions(rfdetr_export, where, caplog):
    model, pictures, wanted = rfdetr_export
    for frame, picture, theirs in zip(
        results(pipelines.detect, pictures, model, where), pictures, wanted, strict=True
    ):
        assert_same_boxes(frame["boxes"], theirs, picture, pixels=0.1, score=0.005)
    assert sum(map(len, wanted)) > 10
    assert "assumes" not in caplog.text


@pytest.fixture(scope="module", params=[False, True], ids=["raw", "decoded"])
def yolox_export(request, torch, tmp_path_factory):
    yolox = pytest.importorskip("yolox.exp")
    from yolox.data.data_augment import preproc
    from yolox.utils import postprocess

    torch.manual_seed(0)
    experiment = yolox.Exp()
    experiment.depth, experiment.width = 0.33, 0.25
    model, pictures = (
        experiment.get_model(),
        [cv2.resize(CAT, (640, 480)), cv2.resize(PICTURES[2], (320, 640))],
    )
    inputs, scales = zip(*(preproc(each[..., ::-1].copy(), (320, 320)) for each in pictures), strict=True)
    batch = torch.tensor(np.stack(inputs))
    for layer in model.head.obj_preds:
        layer.bias.fill_(4)
    calibrate(model, lambda: model(batch), "cls_preds", share=0.0005)
    found = [np.zeros((0, 7)) if each is None else each for each in postprocess(model(batch), 80, 0.5, 0.45)]
    wanted = [
        np.column_stack([each[:, :4] / scale, each[:, 4] * each[:, 5], each[:, 6]])
        for each, scale in zip(found, scales, strict=True)
    ]
    model.head.decode_in_inference, path = request.param, tmp_path_factory.mktemp("yolox") / "yolox.onnx"
    torch.onnx.export(model, batch[:1], path, input_names=["images"], output_names=["output"], dynamo=False)
    return path, pictures, wanted


def test_yolox_agrees_with_its_own_post_processing(yolox_export, where):
    path, pictures, wanted = yolox_export
    for frame, picture, theirs in zip(
        results(pipelines.detect, pictures, path, where), pictures, wanted, strict=True
    ):
        assert_same_boxes(frame["boxes"], theirs, picture, pixels=0.1, score=0.002)
    assert sum(map(len, wanted)) > 10


@pytest.fixture(
    scope="module",
    params=[
        "yolo11n", "yolov10n nms=false", "yolo26n nms=false", "yolo11n nms=true", "rtdetr-l",
        "yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo26n-obb nms=false", "yolo26n-seg nms=false",
    ],
)  # fmt: skip
def ultralytics_model(request, tmp_path_factory):
    name, _, nms = request.param.partition(" nms=")
    return ultralytics_export(name, tmp_path_factory.mktemp("yolo"), json.loads(nms or "null"))


def test_detect_agrees_with_ultralytics(ultralytics_model, where):
    path, predictions = ultralytics_model
    frames = results(pipelines.detect, PICTURES, path, where, threshold=0.3)
    count = 0
    for frame, picture, theirs in zip(frames, PICTURES, predictions, strict=True):
        found = theirs.boxes if theirs.obb is None else theirs.obb
        # It scales rotated boxes alike along both axes, where the resized picture's sides were rounded.
        pixels = 0.05 if theirs.obb is None else 0.5
        count += assert_same_boxes(
            frame["boxes"], np.column_stack([found.xyxy, found.conf, found.cls]), picture, pixels
        )
    assert count > 10
    if predictions[0].obb is not None:
        tensor, geometry = n.letterbox(n.frames(PICTURES), width=SIDE, height=SIDE, std=255)
        corners = n.rotated_boxes(n.onnx(path, tensor)[0], geometry=geometry, threshold=0.3)[1]
        for frame, theirs in zip(finish(Graph(corners=corners), **where)[0], predictions, strict=True):
            for ours in frame["corners"]:
                assert abs(theirs.obb.xyxyxyxy.numpy() - ours).max((1, 2)).min() < 0.5
