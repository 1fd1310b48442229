"""`detect` and `classify` take a model's preprocessing and class names from what it states."""

import json

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from aclflow import Graph, GraphError, pipelines
from aclflow import nodes as n
from aclflow.io.text import read_text
from aclflow.nodes.detection.model_files import ModelFiles
from aclflow.pipelines._class_names import class_names
from tests.cli.test_command import python
from tests.pipelines.test_model_pipelines import one_frame, saved, tiny_yolo
from tests.support import finish, noise, same

PICTURE = noise((32, 64, 3))
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
NORMALISES = {"do_normalize": True, "image_mean": list(MEAN), "image_std": list(STD)}


def pillow(size, method=Image.BILINEAR, picture=PICTURE):
    return np.asarray(Image.fromarray(picture).resize(size, method)) / 255


STRETCHED, CROPPED, ZOOMED = pillow((8, 8)), pillow((16, 8))[:, 4:12], pillow((32, 16))[4:12, 12:20]
SAMPLED = cv2.resize(PICTURE, (16, 8))[:, 4:12] / 255


def echo(folder, sides="1, 3, 8, 8", files=None, **metadata):
    """A classifier whose scores are its input."""
    folder.mkdir(exist_ok=True)
    path = saved(folder, f"echo (float[{sides}] image) => (float[1, C] scores) {{ scores = Flatten(image) }}")
    onnx.helper.set_model_props(model := onnx.load(path), metadata)
    onnx.save(model, path)
    for name, settings in (files or {}).items():
        (folder / name).write_text(json.dumps(settings))
    return path


def input_of(model, **settings):
    frame = one_frame(pipelines.classify, PICTURE, model, top=192, softmax=False, **settings)
    return frame["scores"][np.argsort(frame["classes"])].reshape(3, 8, 8).transpose(1, 2, 0).astype(float)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({**NORMALISES, "size": 8}, (STRETCHED - MEAN) / STD),
        ({**NORMALISES, "size": {"height": 8, "width": 8}, "do_normalize": False}, STRETCHED),
        ({"do_rescale": False, "do_normalize": False, "size": 8}, STRETCHED * 255),
        ({"rescale_factor": 1 / 127.5, "rescale_offset": True, "size": 8}, STRETCHED * 2 - 1),
        ({**NORMALISES, "size": 8, "crop_pct": 0.5}, (ZOOMED - MEAN) / STD),
        (
            {**NORMALISES, "size": {"shortest_edge": 8}, "do_center_crop": True, "crop_size": 8},
            (CROPPED - MEAN) / STD,
        ),
        (
            {"size": 16, "do_center_crop": True, "crop_size": 8, "do_flip_channel_order": True},
            ZOOMED[..., ::-1],
        ),
        (
            {"do_rescale": True, "size": [16, 16], "crop_size": 8},
            pillow((16, 16))[4:12, 4:12],
        ),
        (
            {"do_rescale": True, "size": {"longest_edge": 8}},
            np.pad(pillow((8, 4)), [(2, 2), (0, 0), (0, 0)]),
        ),
        ({"do_rescale": True, "size": 8, "resample": 3}, pillow((8, 8), Image.BICUBIC)),
    ],
)
def test_an_image_processors_settings_are_followed(tmp_path, caplog, config, expected):
    same(input_of(echo(tmp_path, "N, 3, H, W", {"preprocessor_config.json": config})), expected, 1e-4)
    assert not caplog.records


def test_a_repositorys_files_are_found_above_its_onnx_folder(tmp_path):
    names = {"id2label": {str(number): f"class {number}" for number in reversed(range(192))}}
    files = {"../preprocessor_config.json": {**NORMALISES, "size": 8}, "../config.json": names}
    same(input_of(model := echo(tmp_path / "onnx", files=files)), (STRETCHED - MEAN) / STD, 1e-4)
    frame = one_frame(pipelines.classify, PICTURE, model)
    assert frame["labels"] == [f"class {number}" for number in frame["classes"]]
    assert "labels" not in one_frame(pipelines.classify, PICTURE, echo(tmp_path / "other"))


def test_timms_settings_are_followed(tmp_path):
    config = {"pretrained_cfg": {"mean": list(MEAN), "std": list(STD), "crop_pct": 0.5}}
    zoomed = pillow((32, 16), Image.BICUBIC)[4:12, 12:20]
    same(input_of(echo(tmp_path, files={"config.json": config})), (zoomed - MEAN) / STD, 1e-4)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (
            {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"},
            SAMPLED[..., ::-1] * 255,
        ),
        ({"image.nominalpixelrange": "normalized_1_1", "Image.ColorSpaceGamma": "SRGB"}, SAMPLED * 2 - 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, SAMPLED * 219 + 16),
        ({"task": "classify"}, CROPPED),
    ],
)
def test_metadata_is_followed(tmp_path, metadata, expected):
    same(input_of(echo(tmp_path, **metadata)), expected, 1e-4)


def test_arguments_win_over_metadata_which_wins_over_files(tmp_path):
    model = echo(tmp_path, files={"preprocessor_config.json": {**NORMALISES, "size": 8}}, task="classify")
    same(input_of(model), CROPPED, 1e-4)
    same(input_of(model, std=1, fit="stretch", format="bgr"), STRETCHED[..., ::-1] * 255, 1e-4)
    same(input_of(model, antialias=False), SAMPLED, 1e-4)


@pytest.mark.parametrize(
    ("shape", "processor", "size"),
    [
        ((30, 40), "Detr", (53, 40)),
        ((90, 20), "Detr", (15, 66)),
        ((50, 50), "Detr", (40, 40)),
        ((30, 40), "Yolos", (48, 32)),
    ],
)
def test_a_detrs_input_takes_the_proportions_of_each_image(tmp_path, shape, processor, size):
    """The score of the one box is a hundredth of the width of the input, and its class is the height."""
    model = saved(
        tmp_path,
        """sized (float[1, 3, H, W] pixel_values, int64[N, 64, 64] pixel_mask) => (float[1, 1, 6] found) {
            sides = Shape(pixel_values)
            unmasked = ReduceMin<keepdims = 0>(pixel_mask)
            order = Constant<value = int64[1, 1, 6] {1, 1, 3, 2, 3, 2}>()
            picked = Gather(sides, order)
            kept = Mul(picked, unmasked)
            numbers = Cast<to = 1>(kept)
            scales = Constant<value = float[6] {1, 1, 1, 1, 0.01, 1}>()
            found = Mul(numbers, scales)
        }""",
    )
    config = {"image_processor_type": processor, "size": {"shortest_edge": 40, "longest_edge": 66}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    [box] = one_frame(pipelines.detect, noise((*shape, 3)), model, layout="end2end", threshold=0.01)["boxes"]
    assert (round(box["score"] * 100), box["idx_class"]) == size
    same(np.array([box["x"], box["y"]]), np.float32(3 * np.divide(shape[::-1], size)), 1e-4)


def test_detect_follows_what_is_stated_too(tmp_path):
    red = np.full((32, 32, 3), (204, 0, 0), np.uint8)
    config = tmp_path / "preprocessor_config.json"
    config.write_text(json.dumps({"size": 32, "rescale_factor": 1 / 340, "do_flip_channel_order": True}))
    boxes = one_frame(pipelines.detect, red, tiny_yolo(tmp_path))["boxes"]
    assert set(boxes["idx_class"]) == {2}
    same(boxes["score"], np.full(16, 0.6, "f4"), 1e-5)
    config.write_text(json.dumps({"size": 40, "crop_size": 32}))
    with pytest.raises(GraphError, match=r"cannot follow: a centre crop.*fit="):
        one_frame(pipelines.detect, red, tiny_yolo(tmp_path))


@pytest.mark.parametrize(
    ("metadata", "config", "message"),
    [
        ({"Image.ColorSpaceGamma": "Linear"}, {}, "gamma 'Linear'. Give mean= and std="),
        ({"Image.BitmapPixelFormat": "Bgra8"}, {}, "'Bgra8'. Give format="),
        ({"Image.BitmapPixelFormat": "Gray8"}, {}, "gray pixels"),
        ({}, {"do_normalize": True}, "mean None"),
        ({}, {**NORMALISES, "image_std": [0, 1, 1]}, "deviation"),
        ({}, {"do_color_quantize": True}, "do_color_quantize"),
        ({}, {"size": {"shortest_edge": 8}}, "one fixed shape. Give fit="),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_it_is_replaced(tmp_path, metadata, config, message):
    model = echo(tmp_path, files={"preprocessor_config.json": config}, **metadata)
    with pytest.raises(GraphError, match=f"cannot follow.*{message}"):
        input_of(model)
    same(input_of(model, mean=0, std=255, fit="crop", format="rgb", antialias=False), SAMPLED, 1e-4)


def test_a_damaged_settings_file_is_refused_and_an_unrelated_one_is_not(tmp_path):
    (tmp_path / "config.json").write_text("// some program's settings")
    same(input_of(model := echo(tmp_path), mean=0, std=255), SAMPLED, 1e-4)
    (tmp_path / "preprocessor_config.json").write_text('{"size": ')
    with pytest.raises(GraphError, match=r"preprocessor_config.json' is not valid JSON"):
        input_of(model)


def test_what_is_assumed_is_logged_once(tmp_path, caplog):
    graph = Graph(**pipelines.classify(n.frames([PICTURE] * 3), echo(tmp_path), mean=1))
    finish(graph), finish(graph)
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "assumes format=rgb, std=(58.395, 57.12, 57.375), fit=crop;" in record.getMessage()


def test_the_command_prints_what_is_assumed_once(tmp_path):
    cv2.imwrite(tmp_path / "in.png", PICTURE)
    words = ["run", "detect", "in.png", "--device", "cpu", "--results", "out.jsonl"]
    ended = python("-m", "aclflow", *words, "--set", f"model={tiny_yolo(tmp_path)}", cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("assumes format=rgb, mean=0, std=255, fit=pad") == 1


def names_in(folder, text, classes, name="labels.txt", encoding="utf-8", **options):
    (path := folder / name).write_bytes(text.encode(encoding))
    return class_names(path, None, ModelFiles(folder / "model.onnx"), classes, **options)


@pytest.mark.parametrize(
    "text",
    [
        "person\ncafé au lait\nno",
        "# classes\r\n\r\n person \r\ncafé au lait\r\n\r\nno\r\n\r\n",
        "person, café au lait, no\n",
        *(
            "".join(
                f"{first + k}{between}{name}\n" for k, name in enumerate(["person", "café au lait", "no"])
            )
            for first in (0, 1)
            for between in (" ", ": ", ". ", "\t", ",", ";", ") ", " - ", "  ")
        ),
        "2 no\n0 person\n1 café au lait\n",
        "My classes\n0 person\n1 café au lait\n2 no\n",
        'id,name,colour\n0,person,red\n1,"café au lait",brown\n2,no,\n',
        "Classes\nname;id\nperson;1.0\ncafé au lait;2.0\nno;3.0\n",
        "person,0\ncafé au lait,1\nno,2\n",
        '["person", "caf\\u00e9 au lait", "no"]',
        '{"1": "café au lait", "0": "person", "2": "no"}',
        '{"person": 0, "no": 2, "café au lait": 1}',
        '{"model_type": "vit", "id2label": {"0": "person", "1": "café au lait", "2": "no"}}',
        '{"0": ["n01", "person"], "1": ["n02", "café au lait"], "2": ["n03", "no"]}',
        "{0: 'person',\n 1: 'café au lait',\n 2: 'no'}",
        "path: set\nnames:\n  0: person\n  1: café au lait  # a drink\n  2: no\n",
        "nc: 3\nnames: [person, 'café au lait', no]\n",
        "- person\n- café au lait\n- no\n",
    ],
)
def test_labels_are_read_in_each_form_and_must_match(tmp_path, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert names_in(tmp_path, text, 3, encoding=encoding) == ["person", "café au lait", "no"]
    for classes in (2, 4):
        with pytest.raises(GraphError, match=f"has 3 names.* for {classes} classes"):
            names_in(tmp_path, text, classes)


@pytest.mark.parametrize(
    "names",
    [
        ["7up", "3d printer", "1 way sign"],
        ["0", "1", "2"],
        ["1 euro", "2 euros"],
        ["0 mph", "10 mph", "20 mph"],
        ["1 cent", "1 euro", "2 cents", "2 euros"],
        ["1.5 litre", "2.5 litre"],
        ["0-2 years", "3-9 years"],
        ["20 km/h", "30 zone"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
    ],
)
def test_names_that_only_look_numbered_stay_whole(tmp_path, names):
    assert names_in(tmp_path, "\n".join(names), len(names)) == names


def test_numbers_with_gaps_may_leave_out_class_0(tmp_path):
    for classes in (5, None):
        assert names_in(tmp_path, "1 person\n2 car\n4 dog", classes) == ["0", "person", "car", "3", "dog"]


def test_numbers_from_1_need_a_known_number_of_classes(tmp_path):
    with pytest.raises(GraphError, match="whether its first class is 0 or 1"):
        names_in(tmp_path, "1 person\n2 car", None)
    files = ModelFiles(tmp_path / "model.onnx")
    assert class_names(tmp_path / "labels.txt", ["a", "b"], files, None) == ["person", "car"]


def test_gaps_keep_the_numbers_of_the_classes(tmp_path):
    assert names_in(tmp_path, "0 person\n1 car\n4 dog", 5) == ["person", "car", "2", "3", "dog"]
    with pytest.raises(GraphError, match="numbered 0 to 4, for 3 classes"):
        names_in(tmp_path, "0 person\n1 car\n4 dog", 3)


@pytest.mark.parametrize(
    "text", ["background\ncat\ndog", "cat\ndog", "0 cat\n1 dog", "1 cat\n2 dog", "1 background\n2 cat\n3 dog"]
)
def test_an_ssds_labels_may_leave_out_the_background(tmp_path, text):
    assert names_in(tmp_path, text, 3, has_background=True) == ["background", "cat", "dog"]
    with pytest.raises(GraphError, match="for 5 classes, of which the first is the background"):
        names_in(tmp_path, text, 5, has_background=True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "__background__\ncat", "2 names for 3 classes"),
        ("a.txt", "\n\n", "no names"),
        ("a.txt", "0: cat\n1: dog\n1: cow", "1 is given to both 'dog' and 'cow'"),
        ("a.csv", "id,name\n", "header must be followed"),
        ("a.json", '["cat", "dog"', "neither JSON nor YAML"),
        ("a.yaml", "train: images\n", "list of names"),
    ],
)
def test_bad_labels_are_refused(tmp_path, name, text, message):
    with pytest.raises(GraphError, match=message):
        names_in(tmp_path, text, 3, name, has_background=True)


def test_both_pipelines_count_a_files_names(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("cat\ndog\n")
    for pipeline, model, classes in [
        (pipelines.detect, tiny_yolo(tmp_path), 3),
        (pipelines.classify, echo(tmp_path / "echo"), 192),
    ]:
        with pytest.raises(GraphError, match=f"labels.txt' has 2 names for {classes} classes"):
            pipeline(n.frames([PICTURE]), model, labels=labels)


def test_the_awkward_labels_files(data):
    def read(name, classes):
        return class_names(data / "awkward" / name, None, ModelFiles(data / "model.onnx"), classes)

    assert read("labels_numbered.txt", 3) == read("labels_data.yaml", 3) == ["person", "café", "dog"]
    assert read("detect_comment.txt", 5) == ["person", "car", "dog", "cat", "bus"]


@pytest.mark.parametrize("text", ["niño\nperro\n", "piéton\nvélo\n", "Fußgänger\nTür\n"])
def test_a_short_list_that_windows_saved_keeps_its_letters(tmp_path, text):
    (path := tmp_path / "labels.txt").write_bytes(text.encode("cp1252"))
    assert read_text(path) == text
