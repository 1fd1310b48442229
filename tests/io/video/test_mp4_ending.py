"""An MP4 shows its last frames, wherever its last fragment begins among the B-frames."""

import av
import pytest

from aclflow import Graph
from aclflow import nodes as n
from tests.support import finish
from tests.support.footage import make, numbered, numbers_in

B_FRAMES = {"bf": "3", "b_strategy": "0", "g": "100"}


def check(path, count):
    assert numbers_in(path) == list(range(count))
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert float(stream.duration * stream.time_base) == pytest.approx(count / 10, abs=0.002)
        assert container.duration / av.time_base >= count / 10 - 0.002


@pytest.mark.parametrize("count", [8, 12, 13, 17])
@pytest.mark.parametrize("suffix", ["mp4", "mov"])
def test_an_encoded_file_shows_its_last_frames(tmp_path, suffix, count):
    frames = n.frames([numbered(k) for k in range(count)], fps=10)
    finish(Graph(n.write_video(frames, path := tmp_path / f"a.{suffix}", options=B_FRAMES)))
    check(path, count)


@pytest.mark.parametrize("count", [8, 12, 13, 17])
@pytest.mark.parametrize("sound", [0, 1])
def test_a_segment_shows_its_last_frames(tmp_path, sound, count):
    source = make(tmp_path / "a.mp4", range(count), sound=sound, **B_FRAMES)
    finish(Graph(n.write_segments(n.video(source), path := tmp_path / "b.mp4")))
    check(path, count)
