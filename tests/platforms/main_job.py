"""The command that counts cars in a real video, whose results on aarch64 must equal those on this machine."""

import json
import subprocess
import sys
from itertools import islice

import av

from .tools import DATA, REPOSITORY, CheckError, Row, output_of

_FRAMES, _SIZE = range(50, 110, 2), (192, 108)  # A car crosses the line in this part of the video.
_SETTINGS = ["model=motion", "min_area=40", 'lines={"road": [(0.05, 0.5), (0.95, 0.5)]}']
# On a busy machine, an emulated driver can take so long to start that it would be taken for a hung one.
_COMMAND = "from aclflow import cli, devices; devices.probe._TIMEOUT_SECONDS = 3600; cli.main()"


def _make_clip(path):
    source = DATA / "video" / "car-detection.mp4"
    if not source.exists():
        raise CheckError(f"there is no test data at {DATA}; set ACLFLOW_TEST_DATA")
    with av.open(source) as original, av.open(path, "w") as clip:
        stream = clip.add_stream("libx264", 6, width=_SIZE[0], height=_SIZE[1], pix_fmt="yuv420p")
        for frame in islice(original.decode(video=0), _FRAMES.start, _FRAMES.stop, _FRAMES.step):
            picture = frame.reformat(*_SIZE).to_ndarray()
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        clip.mux(stream.encode())


class MainJob:
    """A short clip in `folder`, and what the `count` pipeline makes of it here with NumPy."""

    def __init__(self, folder):
        self._folder = folder
        _make_clip(folder / "clip.mp4")
        output_of([sys.executable, "-c", _COMMAND, *self._arguments("cpu", "expected")], cwd=REPOSITORY)
        self._results, self._pictures = self._read("expected")
        if not any(result["crossings"] for result in self._results):
            raise CheckError("nothing is counted in the clip, so equal results would prove nothing")

    def _arguments(self, device, name):
        stem = self._folder / name
        words = ["run", "count", self._folder / "clip.mp4", "--device", device]
        settings = [f"--set={setting}" for setting in _SETTINGS]
        return [*words, *settings, "--results", f"{stem}.jsonl", "--output", f"{stem}.mp4"]

    def _read(self, name):
        results = list(map(json.loads, (self._folder / f"{name}.jsonl").read_text().splitlines()))
        with av.open(self._folder / f"{name}.mp4") as video:
            return results, [frame.to_ndarray().astype(float) for frame in video.decode(video=0)]

    def _difference(self, name):
        results, pictures = self._read(name)
        if not len(results) == len(pictures) == len(self._results):
            return f"{len(results)} results and {len(pictures)} pictures of {len(self._results)}"
        for number, (result, expected) in enumerate(zip(results, self._results, strict=True)):
            if result != expected:
                print(f"here:    {expected}\naarch64: {result}")
                return f"the results of frame {number} differ"
            # The encoder is lossy, and its choices depend on the processor.
            if abs(pictures[number] - self._pictures[number]).mean() > 2:
                return f"the picture of frame {number} differs"
        return None

    def check(self, machine, device):
        """Runs the job on a device of the emulated machine, and compares its results and its video."""
        # Without its site folder, Python has only the wheels, as after a plain install.
        options = [] if device == "gles" else ["-S"]
        ended = machine.python(
            *options,
            "-c",
            f"import sitecustomize; {_COMMAND}",  # -S would leave it out
            *self._arguments(device, device),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        problem = f"exit status {ended.returncode}" if ended.returncode else self._difference(device)
        if problem:
            print(ended.stdout)
        equal = f"the boxes, tracks and counts of {len(self._results)} frames equal x86-64's"
        return Row(f"count on {device}", not problem, problem or equal)
