"""What a video's pictures hold beyond 8-bit colour: HDR, more bits, alpha, and pixels that are not square."""

import io
import subprocess
import sys
from fractions import Fraction

import av
import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import skimage.data
from PIL import Image, ImageCms

from aclflow import DETECTION, Graph, GraphError, SourceError, pipelines
from aclflow import nodes as n
from tests.support import finish, noise, same
from tests.support.footage import numbered

PQ, HLG, BT2020, P3 = 16, 18, 9, 12
# These matrices from linear BT.709 are as BT.2087 and the CSS colour standard print them.
FROM_BT709 = {
    BT2020: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    P3: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
}
PATCHES = np.uint8(
    [[0, 0, 0], [20, 20, 20], [128, 128, 128], [180, 60, 50], [60, 170, 70], [50, 70, 185], [185, 140, 110]]
)


def write(path, planes, pixels, *, codec="ffv1", size=None, count=1, rotation=0, options=None, **tags):
    """Encodes the planes as they are, without loss."""
    height, width = size or planes[0].shape[:2]
    with av.open(str(path), "w") as container:
        video = container.add_stream(codec, 10, options or {}, width=width, height=height, pix_fmt=pixels)
        for name, value in tags.items():
            setattr(video.codec_context, name, value)
        if rotation:
            video.set_display_rotation(rotation)
        for _ in range(count):
            frame = av.VideoFrame(width, height, pixels)
            for plane, samples in zip(frame.planes, planes, strict=True):
                rows = np.frombuffer(plane, samples.dtype).reshape(plane.height, -1)
                rows[:, : samples[0].size] = samples.reshape(len(samples), -1)
            for name in tags.keys() & {"colorspace", "color_range", "color_trc", "color_primaries"}:
                setattr(frame, name, tags[name])
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def first(device="cpu", **streams):
    return finish(Graph(**streams), device, strict=True)[0][0]


def signal_of(light, transfer, primaries):
    """Encodes linear BT.709 light, in which 1 is 203 nits, by the camera's side of BT.2100."""
    light = light @ np.transpose(FROM_BT709[primaries])
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        scene = (light * 0.203) ** (1 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return light ** (1 / 2.4)


def graded(path, light, transfer, primaries=BT2020, pixels="yuv420p10le", side=4):
    """A video with a square patch for each colour of `light`."""
    red, green, blue = signal_of(light, transfer, primaries).T
    luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
    levels = 16 + 219 * luma, 128 + 224 * (blue - luma) / 1.8814, 128 + 224 * (red - luma) / 1.4746
    step, dtype = (4, np.uint16) if "10" in pixels else (1, np.uint8)
    planes = [
        np.kron(np.rint(step * each), np.ones((side // part, side // part))).astype(dtype)
        for each, part in zip(levels, (1, 2, 2), strict=True)
    ]
    return write(path, planes, pixels, colorspace=9, color_trc=transfer, color_primaries=primaries)


@pytest.mark.parametrize(
    ("transfer", "primaries"), [(PQ, BT2020), (HLG, BT2020), (PQ, P3), (1, BT2020), (1, P3)]
)
def test_hdr_and_wide_gamuts_give_back_the_colours_that_they_were_made_from(
    tmp_path, device, transfer, primaries
):
    video = n.video(graded(tmp_path / "a.mkv", (PATCHES / 255) ** 2.4, transfer, primaries))
    frame = first(device, rgb=video, gray=n.convert(video, "gray"), deep=n.convert(video, bits=16))
    same(frame["rgb"][0, ::4], PATCHES, 2)
    same(frame["gray"], cv2.cvtColor(frame["rgb"], cv2.COLOR_RGB2GRAY))
    same(frame["deep"][0, ::4], PATCHES * np.uint16(257), 2 * 257)


def test_highlights_are_compressed_in_order_and_keep_their_hue(tmp_path):
    nits = np.array([100, 203, 400, 1000, 4000])
    light = np.concatenate([np.outer(nits / 203, [1, 1, 1]), np.outer(nits / 203, [1, 0.25, 0.05])])
    picture = first(a=n.video(graded(tmp_path / "a.mkv", light, PQ)))["a"][0, ::4].astype(int)
    assert (np.diff(picture[:5, 0]) > 0).all()
    assert 220 < picture[1, 0] < 235  # This is the reference white.
    assert picture[5:] / picture[5:, :1] == pytest.approx(np.tile([1, 0.561, 0.287], (5, 1)), abs=0.02)


def test_hdr_is_one_launch_with_the_nodes_that_read_it(tmp_path, driver):
    video = n.video(graded(tmp_path / "a.mkv", (PATCHES / 255) ** 2.4, HLG))
    _, stats, _ = finish(Graph(mask=n.threshold(n.convert(video, "gray"), 99)), driver, strict=True)
    assert sum(each.launches for each in stats.devices.values()) == 1


@pytest.mark.parametrize("pixels", ["yuv420p10le", "yuv420p"])
def test_networks_and_written_files_get_the_tone_mapped_picture(tmp_path, pixels):
    video = n.video(graded(tmp_path / "a.mkv", (PATCHES / 255) ** 2.4, HLG, pixels=pixels))
    tensor, _ = n.letterbox(video, width=28, height=4)
    sink = n.write_video(video, tmp_path / "b.mp4", options={"crf": 0})
    [frame] = finish(Graph(sink, rgb=video, tensor=tensor))[0]
    same(frame["rgb"][0, ::4], PATCHES, 3)
    same(frame["tensor"][0].transpose(1, 2, 0), frame["rgb"].astype(np.float32))
    same(first(copy=n.video(tmp_path / "b.mp4"))["copy"], frame["rgb"], 2)


@pytest.mark.parametrize("name", ["hlg.mp4", "pq.mp4"])
def test_the_hdr_charts_have_their_saturation(data, name):
    picture = first(a=n.video(data / "awkward" / name))["a"]
    assert cv2.cvtColor(picture, cv2.COLOR_RGB2HSV)[..., 1].mean() / 255 == pytest.approx(0.6, abs=0.04)


@pytest.mark.parametrize("format", ["avif", "heic"])
def test_an_hdr_photograph_is_tone_mapped_too(tmp_path, format):
    signal = np.kron(signal_of((PATCHES / 255) ** 2.4, PQ, BT2020), np.ones((64, 16, 1)))
    path = tmp_path / f"a.{format}"
    if format == "avif":
        samples = np.uint16(np.rint(signal * 1023))
        path.write_bytes(
            imagecodecs.avif_encode(samples, 100, bitspersample=10, primaries=BT2020, transfer=PQ)
        )
    else:
        photo = pillow_heif.from_bytes("RGB;16", signal.shape[1::-1], np.uint16(signal * 65535).tobytes())
        photo.save(path, quality=-1, chroma=444, color_primaries=BT2020, transfer_characteristics=PQ)
    same(first(a=n.images(path))["a"][32, 8::16], PATCHES * np.uint16(257), 3 * 257)


def test_colours_that_cannot_be_converted_are_refused(tmp_path):
    planes = [np.full((16, 16), 512, np.uint16)] * 3
    with pytest.raises(SourceError, match="ICtCp"):
        first(a=n.video(write(tmp_path / "a.mkv", planes, "yuv444p10le", colorspace=14, color_trc=PQ)))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_gray_video_keeps_its_samples(tmp_path, bits):
    samples = noise((9, 13), np.uint16) >> (16 - bits)
    video = n.video(write(tmp_path / "a.mkv", [samples], f"gray{bits}le"))
    frame = first(a=video, b=n.map(np.copy, video), c=n.flip(video), d=n.convert(video, "gray", bits=8))
    for picture in (frame["a"], frame["b"], frame["c"][:, ::-1]):
        same(picture, samples)
    same(frame["d"], np.uint8(np.rint(samples * (255 / ((1 << bits) - 1)))))
    merged = n.merge({"thermal": n.video(tmp_path / "a.mkv")})
    same(first(a=merged)["a"], samples)


def test_a_thermal_recording_keeps_its_spot(data):
    picture = first(a=n.video(data / "awkward" / "thermal16.mkv"))["a"]
    assert (picture.dtype, np.unique(picture).tolist()) == (np.uint16, [29500, 29600])


@pytest.mark.parametrize(("pixels", "bits"), [("yuv420p10le", 10), ("yuv444p12le", 12), ("gray10le", 10)])
def test_sixteen_bits_hold_every_level_of_deep_video(tmp_path, device, pixels, bits):
    step = 1 << (bits - 8)
    luma = np.tile(np.arange(16 * step, 235 * step, dtype=np.uint16), (2, 1))
    chroma = np.full_like(luma[::2, ::2] if "420" in pixels else luma, 128 * step)
    planes = [luma] if "gray" in pixels else [luma, chroma, chroma]
    video = n.video(write(tmp_path / "a.mkv", planes, pixels, color_range=1))
    frame = first(device, plain=video, deep=n.convert(video, bits=16))
    expected = np.dstack([(luma - 16 * step) / (219 * step)] * 3)
    same(frame["deep"], np.uint16(np.rint(expected * 65535)), 1)
    same(frame["plain"], np.uint8(np.rint(expected * 255)), 1)


def test_deep_rgb_video_keeps_its_samples(tmp_path):
    red, green, blue = noise((3, 6, 10), np.uint16)
    video = n.video(write(tmp_path / "a.mkv", [green, blue, red], "gbrp16le"))
    frame = first(plain=video, deep=n.convert(video, bits=16), red=n.extract_channel(video, "r"))
    same(frame["deep"], np.dstack([red, green, blue]))
    same(frame["plain"], np.uint8(np.rint(frame["deep"] / 257)))
    same(frame["red"], frame["plain"][..., 0])


@pytest.mark.parametrize("pixels", ["yuv420p10le", "yuva420p", "yuva444p12le", "gbrp10le", "bgra"])
def test_nodes_see_deep_or_transparent_video_as_8_bit_rgb(tmp_path, pixels):
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=48, pix_fmt=pixels)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(numbered(5), "rgb24")), *stream.encode()])

    def results(s):
        boxes = n.map(lambda _: np.array([(2, 2, 20, 20, 0, 1, -1)], DETECTION), s)
        return first(
            picture=s,
            blurred=n.gaussian(s),
            small=n.resize(s, width=20, height=10),
            difference=n.absdiff(s, n.previous(s)),
            drawn=n.draw_boxes(s, boxes),
            crops=n.crops(s, boxes, width=4, height=4),
            tensor=n.letterbox(s, width=32, height=32)[0],
            moving=n.foreground(s),
        )

    video = n.video(tmp_path / "a.mkv")
    seen = results(video)
    assert np.abs(seen["picture"] - numbered(5).astype(int)).mean() < 8
    for name, expected in results(n.frames([seen["picture"]])).items():
        same(seen[name], expected)
    frame = first(
        gray=n.convert(video, "gray"), even=n.equalize(video), edges=n.canny(video, low=50, high=99)
    )
    same(frame["even"], cv2.equalizeHist(frame["gray"]))
    same(frame["edges"], cv2.Canny(frame["gray"], 50, 99))


@pytest.mark.parametrize(
    ("pixels", "size"), [("yuva420p", (6, 10)), ("yuva420p", (7, 11)), ("yuva444p10le", (6, 10))]
)
def test_rgba_gives_a_videos_alpha(tmp_path, device, pixels, size):
    step, dtype = (4, np.uint16) if "10" in pixels else (1, np.uint8)
    alpha, luma = noise(size), np.full(size, 126 * step, dtype)
    chroma = np.full_like(luma[::2, ::2] if "420" in pixels else luma, 128 * step)
    stored = np.rint(alpha * ((256 * step - 1) / 255)).astype(dtype)
    video = n.video(write(tmp_path / "a.mkv", [luma, chroma, chroma, stored], pixels))
    frame = first(device, rgba=n.convert(video, "rgba"), alpha=n.extract_channel(video, "a"))
    same(frame["rgba"], np.dstack([np.full((*size, 3), 128, np.uint8), alpha]))
    same(frame["alpha"], alpha)


def test_webm_and_png_video_have_their_alpha(tmp_path, data):
    alpha = first(a=n.convert(n.video(data / "awkward" / "alpha.webm"), "rgba"))["a"][..., 3]
    assert alpha[:, :60].max() < 3
    assert alpha[:, 68:].min() > 252
    video = n.video(write(tmp_path / "a.mov", [picture := noise((6, 10, 4))], "rgba", codec="png"))
    frame = first(rgb=video, rgba=n.convert(video, "rgba"))
    same(frame["rgba"], picture)
    same(frame["rgb"], picture[..., :3])


def test_a_colour_profile_in_a_videos_frames_does_not_crash(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(numbered(3)).save(png := io.BytesIO(), "PNG", icc_profile=profile)
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("png", 10, width=64, height=48, pix_fmt="rgb24")
        stream.set_display_rotation(90)
        for number in range(200):
            packet = av.Packet(png.getvalue())
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 10), True
            packet.pts, packet.dts, packet.duration = number, number, 1
            container.mux(packet)
    script = """if True:
        import sys
        from aclflow import Graph, nodes as n
        with Graph(a=n.video(sys.argv[1])).run("cpu") as run:
            shapes = [frame["a"].shape for frame in run]
        print(len(shapes), set(shapes))
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.mov"], text=True)
    assert printed == "200 {(64, 48, 3)}\n"


def anamorphic(path, **options):
    """It is stored as 48x48, and shown as 96x48."""
    planes = [np.full((side, side), level, np.uint8) for side, level in ((48, 235), (24, 128), (24, 128))]
    return n.video(
        write(path, planes, "yuv420p", codec="libx264", sample_aspect_ratio=Fraction(2), **options)
    )


def shown_ratio(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        return stream.codec_context.width * (stream.sample_aspect_ratio or 1) / stream.codec_context.height


@pytest.mark.parametrize(
    ("change", "ratio"),
    [
        (lambda s: s, 2),
        (lambda s: n.canny(n.gaussian(n.convert(s, "gray")), low=1, high=2), 2),
        (lambda s: n.combine_channels(*[n.extract_channel(s, "r")] * 3), 2),
        (lambda s: n.draw_boxes(s, n.blobs(n.foreground(s))), 2),
        (n.foreground, 2),
        (lambda s: n.map(np.copy, s), 2),
        (lambda s: n.map(lambda picture: picture[..., 0], s), 2),
        (lambda s: n.map(lambda picture: cv2.resize(picture, (96, 48)), s), 2),
        (lambda s: n.resize(s, width=24, height=24), 2),
        (lambda s: n.resize(s, width=64, height=32), 2),
        (lambda s: n.crop(s, width=24, height=48), 1),
        (lambda s: n.rotate(s, 90), 0.5),
    ],
)
def test_a_pixels_aspect_ratio_travels_with_the_image(tmp_path, change, ratio):
    finish(Graph(n.write_video(change(anamorphic(tmp_path / "a.mp4")), tmp_path / "b.mp4")))
    assert shown_ratio(tmp_path / "b.mp4") == ratio


def test_a_recording_keeps_the_aspect_ratio(tmp_path):
    finish(Graph(n.record(tmp_path / "a.msgpack", {"image": anamorphic(tmp_path / "a.mp4")})))
    finish(Graph(n.write_video(n.replay(tmp_path / "a.msgpack")["image"], tmp_path / "b.mp4")))
    assert shown_ratio(tmp_path / "b.mp4") == 2


def test_a_turned_video_has_its_aspect_ratio_turned(tmp_path):
    finish(Graph(n.write_video(anamorphic(tmp_path / "a.mp4", rotation=90), tmp_path / "b.mp4")))
    assert shown_ratio(tmp_path / "b.mp4") == 0.5


def test_the_aspect_ratio_may_change_in_mid_stream(tmp_path):
    planes = [np.full((side, side), 128, np.uint8) for side in (48, 24, 24)]
    parts = [
        write(
            tmp_path / "a.h264", planes, "yuv420p", codec="libx264", count=30, sample_aspect_ratio=aspect
        ).read_bytes()
        for aspect in (Fraction(2), Fraction(1))
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    _, geometry = n.letterbox(n.video(tmp_path / "a.h264"), width=48, height=48)
    assert [frame["g"][1] for frame in finish(Graph(g=geometry))[0]] == [0.5] * 30 + [1] * 30


def test_letterbox_fits_the_picture_as_it_is_shown(tmp_path):
    tensor, geometry = n.letterbox(anamorphic(tmp_path / "a.mp4"), width=32, height=32, value=0)
    frame = first(tensor=tensor, geometry=geometry)
    assert (frame["tensor"][0, 0] > 128).all(1).tolist() == [False] * 8 + [True] * 16 + [False] * 8
    assert frame["geometry"] == pytest.approx([32 / 48, 16 / 48, 0, 8, 48, 48, 32, 32])


def on_the_page(video):
    """The picture that the live page shows of a graph that makes none of its own."""
    with Graph(time=n.time(video), count=n.count_nonzero(n.convert(video, "gray"))).run(
        "cpu", preview=0
    ) as run:
        run.wait()
        [picture] = run._executor.pictures(dict.fromkeys(run.stats().sources), 640).values()
    return np.asarray(Image.open(io.BytesIO(picture.jpeg)))


def test_the_live_page_shows_video_as_a_player_does(tmp_path):
    assert on_the_page(anamorphic(tmp_path / "a.mp4")).shape == (48, 96, 3)
    light = (PATCHES / 255) ** 2.4
    same(on_the_page(n.video(graded(tmp_path / "b.mkv", light, PQ, side=32)))[16, 16::32], PATCHES, 5)
    heat = np.repeat(np.uint16([[29500, 29600]]), 16, axis=1).repeat(16, axis=0)
    same(
        on_the_page(n.video(write(tmp_path / "c.mkv", [heat], "gray16le")))[8, 8::16, 0],
        np.uint8([0, 255]),
        3,
    )
    planes = [
        np.full((side, side), level, np.uint8) for side, level in ((16, 126), (8, 128), (8, 128), (16, 255))
    ]
    same(on_the_page(n.video(write(tmp_path / "d.mkv", planes, "yuva420p")))[8, 8], np.uint8([128] * 3), 3)


@pytest.mark.parametrize("name", ["motion", "edges", "flow", "stabilize"])
def test_built_in_pipelines_take_16_bit_gray_video(tmp_path, name):
    gray = cv2.cvtColor(numbered(9), cv2.COLOR_RGB2GRAY)
    video = n.video(write(tmp_path / "a.mkv", [gray * np.uint16(257)], "gray16le", count=2))
    deep, plain = (getattr(pipelines, name)(s) for s in (video, n.frames([gray] * 2)))
    ours = finish(Graph(n.write_video(deep["video"], tmp_path / "b.mp4"), **deep))[0][-1]
    for key, expected in finish(Graph(**plain))[0][-1].items():
        if key != "video":
            np.testing.assert_array_equal(ours[key], expected)
        else:
            same(np.uint8(ours[key] // 257) if ours[key].dtype == np.uint16 else ours[key], expected, 1)


def test_detect_finds_the_same_face_in_16_bits_and_refuses_pixels_of_unknown_range(data):
    def boxes(picture, **options):
        found = pipelines.detect(n.frames([picture]), data / "models" / "version-RFB-320.onnx", **options)
        return first(boxes=found["boxes"])["boxes"]

    expected = boxes(photo := skimage.data.astronaut())
    assert expected["score"].max() > 0.99
    np.testing.assert_array_equal(boxes(photo * np.uint16(257)), expected)
    with pytest.raises(GraphError, match="range of float32 is unknown; give mean= and std="):
        boxes(np.float32(photo / 255))
    assert boxes(np.float32(photo / 255), mean=0.5, std=0.5)["x"] == pytest.approx(expected["x"], abs=1)
