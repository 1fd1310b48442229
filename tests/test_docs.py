"""The manual is true: its snippets and examples run, and what it names and links to exists."""

import ast
import inspect
import json
import re
import runpy
import shlex
import subprocess
import sys
from functools import reduce

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.config.schema import RunOptions
from tests.support import manual, noise
from tests.support.environment import require
from tests.support.manual import PAGES, ROOT
from tests.support.snippets import parse

DOCS = ROOT / "docs"
# What a snippet may print on stderr. The stand-in models state no preprocessing, and a page may write a file twice.
NOTICES = r"watch it at \S+\n|\S+ does not state all of its preprocessing, .*\n|\S+ already existed, and .*\n"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def runner():
    command = [sys.executable, "-m", "tests.support.snippets"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        yield child


@pytest.fixture
def output_of(runner, tmp_path):
    def run(path):
        print(json.dumps([str(path), str(tmp_path)]), file=runner.stdin, flush=True)
        answer = runner.stdout.readline()
        complaints = re.sub(NOTICES, "", (tmp_path / "err").read_text())
        assert (answer, complaints) == ("done\n", ""), complaints
        return (tmp_path / "out").read_text()

    return run


@pytest.mark.parametrize(
    "page",
    [
        page for page in PAGES if manual.snippets(page) and page.stem != "site"
    ],  # test_site_tutorial.py runs that
    ids=lambda page: page.stem,
)
def test_snippets_run_and_print_what_is_shown(page, output_of):
    snippets = manual.snippets(page)
    assert {language for language, _ in snippets} <= {"python", "sh", "powershell", "text", "json"}
    if any('"cl"' in text for _, text in snippets):
        require("cl")
    printed = output_of(page)
    for language, text in snippets:
        if language == "text":
            assert text in printed
        elif language == "json":
            json.loads(text)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.heavy] if "torch" in path.stem else [])
        for path in sorted((ROOT / "examples").glob("*.py"))
    ],
)
def test_an_example_runs(example, output_of):
    if "torch" in example.stem:
        pytest.importorskip("torch")
    assert output_of(example)


def test_the_index_and_the_readme_list_every_page_and_the_tutorial_every_example():
    listed = manual.links(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"docs/{page.name}" not in listed] == []
    listed = [*manual.links(DOCS / "index.md"), "index.md"]
    assert [page.name for page in DOCS.glob("*.md") if page.name not in listed] == []
    listed = manual.links(DOCS / "tutorial.md")
    assert [
        path.name for path in ROOT.glob("examples/*.py") if f"../examples/{path.name}" not in listed
    ] == []


@each_page
def test_links_lead_somewhere(page):
    for link in manual.links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or manual.anchors(target).count(anchor) == 1, link


def check_name(span):
    """A dotted name must exist, and a call must use only keywords that it has."""
    roots = {"n": n, "aclflow": aclflow, "cv2": cv2, "graph": Graph, "run": aclflow.Run}
    root, *parts = re.match(r"[\w.]*", span)[0].split(".")
    if root not in roots or not parts or parts == ["service"]:
        return
    if root == "run" and parts[0] in RunOptions.model_fields:  # a key of a site file
        return
    if root == "aclflow" and parts[0] in ("backend", "pipelines"):
        __import__(f"aclflow.{parts[0]}")
    thing = reduce(getattr, parts, roots[root])
    if root != "cv2" and (call := re.fullmatch(r"[\w.]+\(([^()]*)\)", span)):
        known = inspect.signature(thing).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            assert set(re.findall(r"(\w+)=", call[1])) <= set(known), span


@each_page
def test_what_is_named_exists(page):
    for span in manual.spans(page):
        if test := re.fullmatch(r"(test_\w+\.py)(?:::(\w+))?", span):
            tree = ast.parse(next((ROOT / "tests").rglob(test[1])).read_text())
            assert test[2] in [None, *(getattr(each, "name", "") for each in tree.body)], span
        elif path := re.match(r"(?:python )?((?:aclflow|benchmarks|docs|examples|kernels|tests)/\S*)", span):
            assert (ROOT / path[1]).exists(), span
        elif re.match(r'make |pip install "?(-|\.[^/])|aclflow \w+ [^-]', span):
            parse(shlex.split(span))
        else:
            assert not span.startswith("test_"), f"give its file too: {span}"
            check_name(span)


def test_every_guarantee_names_a_test():
    rows = [row for row in manual.rows(DOCS / "guarantees.md") if len(row) == 2]
    assert len(rows) > 20
    assert [claim for claim, test in rows if test != "Tested by" and "`test_" not in test] == []


def arrays_of(result):
    return [np.asarray(each) for each in (result if isinstance(result, tuple | list) else [result])]


def test_the_table_of_opencvs_calls_holds():
    """Both sides of each row are run. Unless it tells of a difference, they must agree."""
    images = {"rgb": noise((48, 64, 3)), "gray": noise((48, 64), seed=1), "other": noise((48, 64), seed=2)}
    images |= {"dx": noise((48, 64), np.float32, 3), "dy": noise((48, 64), np.float32, 4)}
    map_y, map_x = np.indices((48, 64), np.float32) * np.float32(0.83)
    constants = {
        "element": cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5)),
        "weights": np.float32([[0, -1, 0], [-1, 5, -1], [0, -2, 0]]),
        "table": noise(256, seed=5),
        "affine": np.float32([[0.9, 0.1, 2], [-0.1, 0.9, 5]]),
        "homography": np.float32([[0.9, 0.1, 2], [-0.1, 0.9, 5], [0.001, 0, 1]]),
        "map_x": map_x,
        "map_y": map_y,
    }
    rows = manual.rows(DOCS / "from-opencv.md")
    rows = rows[rows.index(["OpenCV", "aclflow", "Difference"]) + 1 : rows.index(["OpenCV", "aclflow"])]
    assert len(rows) > 40
    for theirs, ours, difference in rows:
        expected = eval(theirs.strip("`"), {"cv2": cv2, "np": np, **images, **constants})
        built = eval(ours.strip("`"), {"n": n, **{name: n.input(name) for name in images}, **constants})
        streams = built if isinstance(built, tuple | list) else [built]
        given = {name: image for name, image in images.items() if re.search(rf"[( ]{name}[,)]", ours)}
        frame = Graph(**{f"out{at}": s for at, s in enumerate(streams)}).apply(device="cpu", **given)
        if tolerance := re.match(r"$|Within ([\d.]*\d)|Equal", difference):
            for actual, wanted in zip(frame.values(), arrays_of(expected), strict=True):
                allowed = float(tolerance[1] or 0)
                actual, wanted = np.squeeze(actual).astype(float), np.squeeze(wanted).astype(float)
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=allowed, err_msg=ours)


def test_the_reference_is_current():
    """Making it fails if anything public has no description."""
    for name, text in runpy.run_path(str(DOCS / "reference.py"))["pages"]().items():
        assert (DOCS / name).read_text(encoding="utf-8") == text, "run `python docs/reference.py`"


def test_every_device_node_states_its_accuracy_and_has_a_benchmark():
    public = {name: thing for name, thing in inspect.getmembers(n, callable) if name[0] != "_"}
    on_devices = [name for name, thing in public.items() if "device" in inspect.signature(thing).parameters]
    cases = "".join(path.read_text() for path in (ROOT / "benchmarks" / "cases").glob("*.py"))
    assert [name for name in on_devices if "Accuracy: " not in public[name].__doc__] == []
    operators = set(on_devices) - {"onnx"}  # whole networks have a benchmark of their own
    assert [name for name in operators if not re.search(rf"\bn\.{name}\b", cases)] == []
