"""Files as people have them: turned, damaged, cut, joined and oddly timed."""

import io
import os
import socket
import struct
import zlib
from contextlib import nullcontext
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from aclflow import Graph, NodeError, SourceError
from aclflow import nodes as n
from tests.support import finish, same
from tests.support.footage import add_video, encoded, make, number_of, numbered, numbers_in, packets_in


def read(path, error=None, **options):
    frames = []
    with Graph(picture=n.video(path, **options)).run("cpu") as run:
        with pytest.raises(SourceError, match=error) if error else nullcontext():
            frames.extend(run)
        [stats] = run.stats().sources.values()
    return frames, stats


def numbers(frames):
    return [number_of(frame["picture"]) for frame in frames]


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p", "bgr0"])
def test_video_is_turned_and_mirrored_as_a_phone_asks(tmp_path, pixels):
    def shown(degrees, mirrored):
        with av.open(tmp_path / "phone.mkv", "w") as container:
            video = add_video(container, codec="ffv1", pixels=pixels)
            video.set_display_rotation(degrees, hflip=mirrored)
            container.mux(list(encoded(video, [11])))
        return read(tmp_path / "phone.mkv")[0][0]["picture"]

    stored = shown(0, False)
    for quarters in range(4):
        for mirrored in (False, True):
            turned = np.rot90(stored, quarters)
            expected = turned[:, ::-1] if mirrored else turned
            picture = shown(90 * quarters, mirrored)
            assert picture.shape == expected.shape
            assert np.abs(picture - expected.astype(int)).mean() < (4 if pixels == "yuv422p" else 0.01)


def test_a_photograph_stands_upright(data):
    upright, turned = (f["picture"] for f in finish(Graph(picture=n.images(data / "exif")))[0])
    assert np.abs(upright - turned.astype(int)).mean() < 6
    same(read(data / "exif" / "Landscape_6.jpg")[0][0]["picture"].mean((0, 1)), turned.mean((0, 1)), 1)


def test_a_pattern_ignores_the_case_of_its_suffix_and_brackets_in_its_folder(tmp_path):
    (folder := tmp_path / "été [2]").mkdir()
    for name in ("a10.JPG", "a2.jpg", "b.png"):
        Image.fromarray(numbered(1)).save(folder / name)
    assert [f.tag.name for f in finish(Graph(a=n.images(folder / "*.jpg")))[0]] == ["a2.jpg", "a10.JPG"]


async def test_bad_bytes_fail_one_call_alone():
    jpeg, png = (saved(Image.fromarray(numbered(5)), format) for format in ("JPEG", "PNG"))
    header = b"IHDR" + struct.pack(">II", 15_000, 15_000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    large = saved(Image.fromarray(numbered(5, 200, 200)), "JPEG")
    async with Graph(picture=n.decode(n.input("data"), max_pixels=10_000)).run("cpu") as run:
        for bad in (b"", b"GIF89a", "a.jpg", numbered(1), jpeg[:-200], png[:-200], jpeg[:20], huge, large):
            with pytest.raises(
                NodeError, match=r"decode .*(of an image file|no image|cut short|max_pixels=10,000)"
            ):
                await run.submit(data=bad)
        for good in (jpeg + b"trailer", bytearray(png), np.frombuffer(jpeg, "uint8")):
            assert number_of((await run.submit(data=good))["picture"]) == 5


@pytest.mark.parametrize(
    ("pixels", "matrix", "levels", "planes", "expected"),
    [
        ("gray", 2, 0, [16], (16, 16, 16)),
        ("gray", 2, 1, [16], (0, 0, 0)),
        ("yuv444p", 8, 2, [100, 128 + 20, 128 - 30], (50, 120, 110)),
    ],
)
def test_gray_and_ycgco_video(tmp_path, pixels, matrix, levels, planes, expected):
    samples = np.broadcast_to(np.uint8(planes)[:, None, None], (len(planes), 16, 16)).squeeze().copy()
    with av.open(tmp_path / "a.mkv", "w") as container:
        video, frame = (
            add_video(container, (16, 16), "ffv1", pixels=pixels),
            av.VideoFrame.from_ndarray(samples, pixels),
        )
        for tagged in (video.codec_context, frame):
            tagged.colorspace, tagged.color_range = matrix, levels
        container.mux([*video.encode(frame), *video.encode()])
    assert tuple(read(tmp_path / "a.mkv")[0][0]["picture"][3, 3]) == expected


def test_missing_and_repeated_stamps_give_rising_times(tmp_path):
    def repeat(packets):
        for packet in packets:
            packet.pts = packet.dts = 3 if packet.pts in (4, 5) else packet.pts
        return packets

    frames, _ = read(make(tmp_path / "raw.h264", range(12), bf="2"))
    assert numbers(frames) == list(range(12))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 10)
    frames, _ = read(make(tmp_path / "repeats.mkv", range(9), edit=repeat))
    assert numbers(frames) == list(range(9))
    assert [frame.time for frame in frames] == pytest.approx(
        [0, 0.1, 0.2, 0.3, 0.35, 0.4, 0.6, 0.7, 0.8], abs=0.01
    )


def test_joined_files_change_size_and_format_and_restart_their_clock(tmp_path):
    parts = [((48, 64), "yuv420p"), ((66, 98), "yuv420p10le"), ((49, 65), "yuv444p")]
    with (tmp_path / "joined.ts").open("wb") as file:
        for part, (size, pixels) in enumerate(parts):
            path = make(tmp_path / "part.ts", range(10 * part, 10 * part + 10), size=size, pixels=pixels)
            file.write(path.read_bytes())
    frames, stats = read(tmp_path / "joined.ts")
    assert (numbers(frames), stats.damaged) == (list(range(30)), 0)
    assert [frame["picture"].shape[:2] for frame in frames[::10]] == [size for size, _ in parts]
    assert [frame.index for frame in frames if frame.discontinuity] == [10, 20]
    assert np.diff([frame.time for frame in frames]) == pytest.approx(0.1)


def test_cover_art_is_passed_over(tmp_path):
    for name, count in (("film.mp4", 5), ("song.mp4", 0)):
        with av.open(tmp_path / name, "w") as container:
            cover = add_video(container, (32, 32), "mjpeg", pixels="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic.value
            film = list(encoded(add_video(container), range(count))) if count else []
            container.mux([*encoded(cover, [99]), *film])
    assert numbers(read(tmp_path / "film.mp4")[0]) == list(range(5))
    read(tmp_path / "song.mp4", "holds no video")


@pytest.mark.parametrize("victim", [14, 27, 28, 29])
def test_a_damaged_packet_is_counted_and_passed_over(tmp_path, victim, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))  # threads hold the last frames back
    packet = packets_in(path := make(tmp_path / "a.mp4", g="1"))[victim]
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))
    frames, stats = read(path)
    assert (numbers(frames), stats.damaged) == ([k for k in range(30) if k != victim], 1)
    assert [frame.time for frame in frames] == pytest.approx([k / 10 for k in numbers(frames)])


@pytest.mark.parametrize("sound", [0, 6])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.mp4", "faststart"),
        ("a.mp4", "frag_keyframe+empty_moov"),
        ("a.mkv", ""),
        ("a.avi", ""),
        ("a.ts", ""),
    ],
)
def test_a_cut_file_gives_its_good_frames_and_then_says_so(tmp_path, name, flags, sound):
    path = make(tmp_path / name, sound=sound, muxing={"movflags": flags} if flags else {}, bf="2")
    frames, stats = read(path)
    assert (numbers(frames), stats.damaged) == (list(range(30)), 0)
    whole = path.read_bytes()
    for share in (0.5, 0.8):
        path.write_bytes(whole[: int(share * len(whole)) | 1])
        good, _ = read(path, rf"{name}': it is cut short, after \d+ frames")
        assert len(good) >= 3
        for frame in good:
            same(frame["picture"], frames[number_of(frame["picture"])]["picture"])


def test_an_mp4_that_lost_its_index_says_so_and_one_with_a_trailer_is_whole(tmp_path):
    whole = make(path := tmp_path / "a.mp4").read_bytes()
    path.write_bytes(whole + b"some maker's notes")
    assert numbers(read(path)[0]) == numbers_in(path) == list(range(30))
    path.write_bytes(whole[: len(whole) // 2])
    assert read(path, "cut short")[0] == []


@pytest.mark.parametrize(
    "name", ["-", "pipe:0.mkv", "concat:a|b.mkv", "rtsp:/a.mkv", "100%d.mkv", "a?b#c*.mkv"]
)
def test_a_path_is_never_a_protocol_or_a_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path, copy = Path(name), Path(f"{name}.mkv")
    path.parent.mkdir(exist_ok=True)
    make(tmp_path / "made.mkv", range(3)).rename(path)
    finish(Graph(n.write_video(n.video(path), copy)))
    assert numbers(read(copy)[0]) == [0, 1, 2]


def test_text_is_no_picture_and_leads_nowhere(tmp_path, monkeypatch):
    (tmp_path / "cameras.txt").write_text("the door, the yard\n" * 99)
    read(tmp_path / "cameras.txt", "no video")
    read("admin:hunter2@camera/a", r"^(?!.*hunter2).*'admin:\*\*\*@camera/a': No such file")
    with socket.create_server(("127.0.0.1", 0)) as server:
        lines = (
            "#EXTM3U",
            "#EXT-X-TARGETDURATION:1",
            "#EXTINF:1,",
            "http://127.0.0.1:{}/a.ts",
            "#EXT-X-ENDLIST",
        )
        for name in ("list.png", "list.m3u8"):
            (tmp_path / name).write_text("\n".join(lines).format(server.getsockname()[1]))
            read(tmp_path / name, "cannot read")
            with pytest.raises(SourceError, match="no image"):
                finish(Graph(r=n.images(tmp_path / name)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    monkeypatch.chdir(tmp_path)
    Image.fromarray(numbered(1)).save("private.png")
    Path("list.png").write_text("ffconcat version 1.0\nfile private.png\n")
    with pytest.raises(SourceError, match="no image"):
        finish(Graph(r=n.images("list.png")))


def test_a_file_may_be_deleted_while_it_is_read(tmp_path):
    with Graph(picture=n.video(path := make(tmp_path / "a.mp4"))).run("cpu") as run:
        next(run)
        path.unlink()
        assert numbers(run) == list(range(1, 30))


def test_hardware_decoding_gives_the_same_pictures_with_or_without_hardware(tmp_path):
    for pixels in ("yuv420p", "yuv444p"):  # GPUs decode only the first
        path = make(tmp_path / "a.mp4", range(6), size=(144, 256), pixels=pixels, bf="2")
        for ours, expected in zip(read(path, hardware=True)[0], read(path)[0], strict=True):
            same(ours["picture"], expected["picture"])


def test_the_part_of_a_packet_that_ends_a_cut_transport_stream_is_never_decoded(tmp_path):
    whole = make(path := tmp_path / "a.ts").read_bytes()
    path.write_bytes(whole[:-200])
    frames, stats = read(path, "cut short")
    assert (numbers(frames), stats.damaged) == (list(range(29)), 0)


def test_longer_sound_does_not_raise_the_expected_frames(tmp_path):
    path = make(tmp_path / "a.mp4", sound=5, muxing={"movflags": "frag_keyframe+empty_moov"})
    frames, stats = read(path)
    assert (len(frames), stats.expected) == (30, pytest.approx(30, abs=1))
