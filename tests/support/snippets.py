"""Runs pages of the manual and examples in one process, since starting Python would be most of their cost.

Each line of input is a path and a folder, as JSON. A line answers it once `out` and `err` are in that folder.
"""

import faulthandler
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
import traceback
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import cv2
import onnx.parser
import typer

from aclflow import Graph, cluster
from aclflow import nodes as n
from aclflow.cli import app
from tests.support.manual import ROOT, snippets

COMMAND = typer.main.get_command(app)
MODELS = {
    "yolov8n.onnx": """(float[1, 3, 640, 640] image) => (float[1, 6, 8] out)
        <int64[3] shape = {1, 6, 8}, float[6, 1] units = {640, 640, 640, 640, 1, 1}> {
        pooled = MaxPool <kernel_shape = [1, 1], strides = [160, 160]> (image)
        fractions = Reshape(pooled, shape)
        out = Mul(fractions, units) }""",
    "resnet18.onnx": """(float[N, 3, 224, 224] image) => (float[N, 3] out)
        { pooled = GlobalAveragePool(image) out = Flatten(pooled) }""",
}
_run, _pattern, _on_cluster = Graph.run, n.pattern, cluster.run


def on_numpy(graph, device="auto", **options):
    """It compiles nothing. A snippet that names a device gets it."""
    return _run(graph, "cpu" if device == "auto" else device, **options)


def short_street(*, count=None, **options):
    return _pattern(count=count if count and count <= 60 else 4, **options)


@contextmanager
def on_one_machine(pipeline, sources, address, *, arguments):
    _on_cluster(pipeline, sources, address, arguments=arguments).stop()  # checks them, and never connects
    cameras = n.merge({name: n.video(path) for name, path in sources.items()})
    with Graph(**pipeline(cameras, **arguments)).run() as run:
        add = run.add_source
        run.add_source = lambda name, path: add(name, n.video(path))
        yield run


def with_stand_ins(text):
    """A camera or a model's address becomes a file, and a port any that is free."""
    text = re.sub(r"rtsp://(?:\S*@)?(\w+)/stream", r"\1.mp4", text)
    text = text.replace("hf://facebook/detr-resnet-50", "yolov8n.onnx")
    assert not re.search(r"(?<!unix)://", re.sub(r"#.*", "", text)), f"an address has no stand-in:\n{text}"
    return re.sub(r"(preview[ =])8000", r"\g<1>0", text)


def create_files():
    """The files that the manual supposes its reader to have."""
    with Graph(n.write_video(n.pattern(width=160, height=90, count=6), "street.mp4")).run() as run:
        run.wait()
    for camera in ("gate", "yard", "door"):
        shutil.copy("street.mp4", f"{camera}.mp4")
    for name, graph in MODELS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {graph}'), name)
    Path("imagenet.txt").write_text("red\ngreen\nblue\n")
    Path("photos").mkdir()
    cv2.imwrite("photos/street.jpg", cv2.VideoCapture("street.mp4").read()[1])


def parse(words):
    """Holds a command to its program's own parser, or to the files that define what it names."""
    match words:
        case ["aclflow", name, *arguments]:
            COMMAND.commands[name].make_context(name, arguments)
        case ["ray", name, *arguments]:
            from ray.scripts.scripts import cli, click

            command = cli.commands[name]
            assert command.make_parser(click.Context(command)).parse_args(arguments)[1] == []
        case ["make", target, *settings]:
            makefile = (ROOT / "Makefile").read_text()
            assert f"\n{target}:" in makefile
            assert all(f"\n{setting.partition('=')[0]} ?=" in makefile for setting in settings)
        case ["pip", "install", what] | ["pip", "install", "--editable", what]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.fullmatch(r"\.(?:\[(.+)\])?", what)[1]
            assert not extras or set(extras.split(",")) <= set(project["optional-dependencies"])
        case ["python", "-m", "venv", ".venv"] | ["source", ".venv/bin/activate"]:
            pass
        case _:
            raise AssertionError(f"nothing checks the command {words}")


def shell(line):
    words = shlex.split(line, comments=True)
    match words:
        case ["aclflow", *arguments]:
            if "--cluster" in arguments:
                parse(words)
                del arguments[(at := arguments.index("--cluster")) : at + 2]
            if "--hardware" in arguments:  # It would warn that this machine has no decoder.
                parse(words)
                arguments.remove("--hardware")
            assert not COMMAND.main(arguments, standalone_mode=False)
        case ["python", script]:
            run_script(script)
        case [_, *_]:
            parse(words)


def run_script(path):
    with patch.object(sys, "argv", [str(path)]):
        runpy.run_path(str(path), run_name="__main__")


def run_page(page):
    """A page's snippets share their names. One that begins with a file's name is saved for a later command."""
    create_files()
    names, commands = {"__name__": "__main__"}, "".join(text for kind, text in snippets(page) if kind == "sh")
    for language, text in snippets(page):
        if language == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
            assert named[1] in commands, f"no command runs {named[1]}"
            Path(named[1]).write_text(with_stand_ins(text))
        elif language == "python":
            exec(compile(with_stand_ins(text), page.name, "exec"), names)
        elif language == "sh":
            for line in with_stand_ins(text).splitlines():
                shell(line)


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    Graph.run, n.pattern, cluster.run = on_numpy, short_street, on_one_machine
    for line in sys.stdin:
        path, folder = map(Path, json.loads(line))
        with chdir(folder), Path("out").open("w") as out, Path("err").open("w") as err:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            faulthandler.dump_traceback_later(200, exit=True)
            try:
                (run_page if path.suffix == ".md" else run_script)(path)
            except BaseException:
                traceback.print_exc()
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
        print("done", file=answers)


if __name__ == "__main__":
    serve()
