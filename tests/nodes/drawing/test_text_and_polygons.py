import logging
import threading
from functools import partial
from itertools import islice
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, features

from aclflow import Error, Graph, Param
from aclflow import nodes as n
from aclflow.nodes.drawing import _fonts, _lettering
from aclflow.plans import placement
from tests.support import SIZES, apply, finish, noise, on, same, stream

INK = (250, 10, 99)
CONCAVE = [(5, 4), (250, 11), (101, 30), (240, 65), (12, 57)]


def system_font(family):
    if (found := _fonts._installed(family)) is None:
        pytest.skip(f"the font {family} is not installed")
    return found.path


def written(image, text, position, font, fill=INK):
    """Pillow's drawing of a text whose plate has its top left corner at `position`."""
    picture = Image.fromarray(image)
    for number, line in enumerate(text.splitlines()):
        place = position[0] + 4, position[1] + 19 + 25 * number
        ImageDraw.Draw(picture).text(place, line, fill, font, anchor="ls")
    return np.asarray(picture)


def test_text_equals_pillows(device):
    for shape in SIZES:
        image, text = noise((*shape, 3)), "Gate 7: jump\n12%"
        drawn = apply(partial(n.draw_text, text=text, color=INK, background=None), image, device=device)
        same(drawn, written(image, text, (0, 0), ImageFont.load_default(20)), 1)


@pytest.mark.parametrize(
    ("text", "family"),
    [("Вход №3", "DejaVu Sans"), ("مدخل الباب", "DejaVu Sans"), ("东门入口", "WenQuanYi Micro Hei")],
)
def test_other_scripts_are_drawn_in_a_font_that_has_them(text, family, monkeypatch):
    path, image = system_font(family), noise((40, 160, 3))
    expected = written(image, text, (3, 5), ImageFont.truetype(path, 20))
    fonts = [_fonts.Font(system_font(each)) for each in ("DejaVu Sans", "WenQuanYi Micro Hei")]
    monkeypatch.setattr(_fonts, "system_fonts", lambda: fonts)
    forget_fonts()
    for font in (None, path, family):
        options = {"position": (3, 5), "color": INK, "background": None, "font": font}
        same(apply(partial(n.draw_text, text=text, **options), image, device="cpu"), expected, 1)
    forget_fonts()


def forget_fonts():
    _fonts.font_for.cache_clear()
    _lettering.render.cache_clear()


def test_a_line_may_need_several_fonts():
    for family in ("DejaVu Sans", "WenQuanYi Micro Hei"):
        system_font(family)
    runs = _lettering._runs("باب 东门", _fonts.BUILT_IN)
    assert [text for text, _ in runs] == ["东门", "باب "]
    assert all(_fonts.has_glyph(font, text[0]) for text, font in runs)
    if features.check("raqm"):  # Joined letters are narrower than the same letters apart.
        joined, apart = (_lettering.render(each, 20, _fonts.BUILT_IN) for each in ("ببب", "ب"))
        assert joined.shape[1] < 2.2 * apart.shape[1]


def test_a_missing_glyph_gives_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(_fonts, "system_fonts", list)
    monkeypatch.setattr(_fonts, "_has_warned", False)
    forget_fonts()
    with caplog.at_level(logging.WARNING, "aclflow"):
        drawn = stream(lambda s: n.draw_text(s, "Вход", background=None), [np.zeros((30, 90), "uint8")] * 3)
    forget_fonts()
    assert drawn[0].any()
    [warning] = caplog.messages
    assert "U+0412" in warning
    assert "font=" in warning


def test_a_text_that_changes_compiles_nothing(device):
    texts = ["7", "", "a much longer text " * 3, 'two\nlines "); */ }\0\ud800', 0.126, np.int32(5)]
    shown = ["7", "", texts[2], 'two\nlines "); */ } ?', "0.13", "5"]
    image = noise((60, 640, 3))

    s = n.frames([image] * len(texts))
    values = n.stateful(lambda: lambda _, rest=iter(texts): next(rest), n.time(s))  # noqa: B008
    graph = Graph(drawn=n.draw_text(s, values, color=INK, background=None))
    with mock.patch.object(placement, "compile_pixels", wraps=placement.compile_pixels) as compiling:
        frames, _, _ = finish(graph, device, strict=True)
    for frame, text in zip(frames, shown, strict=True):
        same(frame["drawn"], written(image, text, (0, 0), ImageFont.load_default(20)), 1)
    assert compiling.call_count == 1


def test_a_param_may_hold_the_text():
    caption, image = Param("Gate"), noise((30, 90, 3))
    graph = Graph(drawn=n.draw_text(n.input("image"), caption, color=INK, background=None))
    for caption.value in ("Yard 2", ""):
        expected = written(image, caption.value, (0, 0), ImageFont.load_default(20))
        same(graph.apply(image=image, device="cpu")["drawn"], expected, 1)
    with pytest.raises(Error, match="holds text"):
        caption.value = 3
    with pytest.raises(Error, match="holds a number"):
        Param(3).value = "3"
    with pytest.raises(Error, match="use a number"):
        n.foreground(n.input("image"), caption)


def test_text_is_anchored_and_kept_in_the_picture(device):
    image = np.zeros((100, 200), "uint8")

    def plate(**options):
        drawn = apply(
            lambda s: n.draw_text(s, Param(3), format="n={}", background=255, opacity=1, frame=s, **options),
            image,
            device=device,
        )
        return cv2.boundingRect(drawn)

    left, top, width, height = plate()
    assert (left, top, height) == (0, 0, 25)
    assert plate(position=(0.5, 0.5), anchor="bottom_right") == (100 - width, 25, width, 25)
    assert plate(position=(1, 1)) == (200 - width, 75, width, 25)


def inside(points, shape):
    contour = np.float32(points)
    return np.array(
        [[cv2.pointPolygonTest(contour, (x, y), False) for x in range(shape[1])] for y in range(shape[0])]
    )


@pytest.mark.parametrize("thickness", [1, 2, 5])
def test_polygons_agree_with_opencv(device, thickness):
    # No edge has an even length along its longer axis, so none passes midway between two pixels.
    for points in ([(5, 4), (250, 11), (101, 30), (240, 62), (13, 57)], [(30, 60), (41, 3)]):
        image = noise((70, 264, 3))
        drawn = apply(
            partial(n.draw_polygon, polygon=points, color=INK, thickness=thickness, opacity=0.4),
            image,
            device=device,
        )
        line = cv2.polylines(np.zeros((70, 264), "uint8"), [np.int32(points)], True, 1)
        reach = (thickness - 1) // 2
        outline = cv2.dilate(line, np.ones((thickness,) * 2, "uint8"), anchor=(reach, reach)) > 0
        tinted = cv2.addWeighted(image, 0.6, np.full_like(image, INK), 0.4, 0)
        expected = np.where(inside(points, (70, 264))[..., None] > 0, tinted, image)
        expected[outline] = INK
        same(drawn, expected, 1)
        same(drawn[~outline & (expected == tinted).all(2)], tinted[~outline & (expected == tinted).all(2)], 1)


def test_any_polygons_are_the_same_on_every_device(driver):
    random, shapes, thickness = np.random.default_rng(1), Param([(0, 0), (1, 1)]), Param(1)
    s = n.input("image")
    graph = Graph(drawn=n.draw_polygon(s, shapes, thickness=thickness))
    for reach in (1, 1, 3, 40, 3000):
        for shape in SIZES:
            corners = random.uniform(0.5 - reach, 0.5 + reach, (12, 2)) * shape[::-1]
            corners[::3] = random.uniform(0, 1, (4, 2)) * shape[::-1]
            shapes.value, thickness.value = [corners[:2], corners[2:5], corners[5:]], random.integers(0, 7)
            image = noise((*shape, 3))
            same(*(graph.apply(image=image, device=each, strict=True)["drawn"] for each in (driver, "cpu")))


@on("cpu")
@pytest.mark.parametrize(
    ("format", "dtype", "expected"),
    [
        ("bgra", "uint8", (99, 10, 250, 255)),
        ("gray", "int16", (11810,)),
        ("rgb", "uint16", (64250, 2570, 25443)),
        ("rgb", "float16", INK),
        ("rgb", "float32", INK),
    ],
)
def test_shapes_follow_the_format(device, format, dtype, expected):
    image = noise((40, 70, len(expected)), dtype).squeeze()

    def build(s):
        return n.draw_text(n.draw_polygon(s, CONCAVE, color=INK), "ab", position=(30, 9), color=INK)

    drawn = apply(build, image, device=device, format=format)
    assert tuple(drawn[4, 5].reshape(-1)) == expected
    same(drawn, apply(build, image, device="cpu", format=format), 1e-4)
    same(drawn[:3], image[:3])
    share = 64 / 255
    same(
        drawn[20, 20].astype(float),
        (image[20, 20] * (1 - share) + np.squeeze(expected) * share).astype(float),
        0.51,
    )


def test_each_source_has_its_own_polygon_in_fractions(device):
    zone = Param([(0, 0), (0.5, 0), (0.5, 0.5), (0, 0.5)])
    sizes = {"a": (20, 40), "b": (60, 100)}
    s = n.merge({})
    graph = Graph(drawn=n.draw_polygon(s, zone, frame=s, color=255, thickness=0, opacity=1))
    ready = threading.Event()

    def frames(size):
        ready.wait(10)
        yield from [np.zeros(size, "uint8")] * 3

    with graph.run(device, strict=True) as run:
        for name, size in sizes.items():
            run.add_source(name, n.frames(frames(size)))
        run.set({zone: [(1, 1), (0.5, 1), (0.5, 0.75), (0.5, 0.5), (1, 0.5)]}, "b")
        ready.set()
        found = {(frame.source, cv2.boundingRect(frame["drawn"])) for frame in islice(run, 6)}
    assert found == {("a", (0, 0, 20, 10)), ("b", (50, 30, 50, 30))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.draw_text(s, None), "a string, a Param or a stream"),
        (lambda s: n.draw_text(s, "a" * 5000), "may have 4,096"),
        (lambda s: n.draw_text(s, "a" * 4000, size=512), "too large"),
        (lambda s: n.draw_text(s, "a", format="none"), "with a field"),
        (lambda s: n.draw_text(s, n.source(s), format="{:.1f}"), "cannot show"),
        (lambda s: n.draw_text(s, "a", position=(1, 2, 3)), r"a point \(x, y\)"),
        (lambda s: n.draw_text(s, "a", anchor="middle"), "'center'"),
        (lambda s: n.draw_text(s, "a", font="No Such Family"), "was not found"),
        (lambda s: n.draw_text(s, "a", font=__file__), "cannot be read"),
        (lambda s: n.draw_polygon(s, [(1, 2)]), "2 to 512 points"),
        (lambda s: n.draw_polygon(s, CONCAVE, frame=s), "look like pixels"),
    ],
)
def test_wrong_text_and_polygons_say_what_is_valid(build, message):
    with pytest.raises(Error, match=message):
        apply(build, noise((5, 7)), device="cpu")
