"""Setting params on the live page, in a browser."""

from contextlib import contextmanager

from selenium.webdriver import Keys

from aclflow import Graph, Param
from aclflow import nodes as n
from aclflow.config.pipeline import with_params
from tests.support.visitor import DESKTOP, PHONE, Camera, watched


def pipeline(frames, level: float | Param = 100, step: int | Param = 2, score: float | Param = 0.5):
    boxes = n.filter_boxes(n.blobs(n.threshold(frames, level)), max_overlap=score)
    sampled = n.map(lambda picture, step: picture[::step].size, frames, step)
    return {"video": n.threshold(frames, level), "boxes": boxes, "sampled": sampled}


@contextmanager
def visiting(visitor, size=DESKTOP):
    """Yields the run, and a function that gives a param's values: the shared one, the gate's and the yard's."""

    def build(frames):
        return Graph(**pipeline(frames, **with_params(pipeline, {})))

    with watched(build, {"gate": Camera(), "yard": Camera()}) as run:

        def values(name="level"):
            scopes = (run._executor.controls(source) for source in (None, "gate", "yard"))
            return [next(each.value for each in controls if each.name == name) for controls in scopes]

        visitor.open(run.preview_url, size)
        visitor.sees("#scope", "all cameras")
        yield run, values


def settle(visitor, values):
    """Makes a change and waits for it. Changes are sent in order, so any earlier one has arrived by then."""
    wanted = values("step")[0] + 1
    visitor.type("[name=step]", str(wanted), Keys.ENTER)
    visitor.until(lambda: wanted in values("step"))


def test_a_value_typed_for_one_camera_never_goes_to_another(visitor):
    with visiting(visitor) as (_, values):
        visitor.open_camera("gate")
        visitor.type("[name=level]", "7", Keys.ESCAPE)
        assert visitor.each("[name=level]", "it.value") == ["100"] and list(visitor.tiles()) == ["gate"]
        visitor.click("h1")
        visitor.type("[name=level]", "8", Keys.ESCAPE, Keys.ESCAPE)
        visitor.sees("#scope", "all cameras")
        visitor.click("h1")
        settle(visitor, values)
        assert values() == [100, 100, 100]

        visitor.open_camera("gate")
        visitor.type("[name=level]", "9")
        visitor.click("#back")
        visitor.sees("#scope", "all cameras")
        visitor.until(lambda: values() == [100, 9, 100])
        visitor.open_camera("yard")
        visitor.type("[name=level]", "10")
        visitor.browser.back()
        visitor.sees("#scope", "all cameras")
        settle(visitor, values)
        assert values()[:2] == [100, 9]


def test_a_shared_change_keeps_a_cameras_own_value_and_says_so(visitor):
    with visiting(visitor) as (_, values):
        visitor.open_camera("gate")
        visitor.type("[name=level]", "50", Keys.ENTER)
        visitor.sees(".differs", "This camera's own value")
        visitor.browser.refresh()
        visitor.sees("#scope", "only gate")
        visitor.click("#back")
        visitor.sees("#scope", "all cameras")
        visitor.type("[name=level]", "200", Keys.ENTER)
        visitor.until(
            lambda: (
                {name: each["shade"] for name, each in visitor.tiles().items()} == {"gate": 255, "yard": 0}
            )
        )
        assert values() == [200, 50, 200] and "Not for gate" in visitor.text(".differs")
        assert ["own level" in each["text"] for each in visitor.tiles().values()] == [True, False]
        visitor.browser.back()
        visitor.sees("#scope", "only gate")
        visitor.click(".differs .share")
        visitor.until(lambda: values() == [200, 200, 200] and not visitor.text(".differs, .own"))


def test_sliders_keep_to_whole_numbers_and_to_the_valid_range(visitor):
    with visiting(visitor) as (run, values):
        visitor.find(".slider[aria-label=step]").send_keys(Keys.RIGHT)
        visitor.until(lambda: values("step")[0] != 2)
        assert repr(values("step")) == "[3, 3, 3]"
        visitor.find(".slider[aria-label=score]").send_keys(Keys.END)
        visitor.until(lambda: values("score")[0] == 1)
        assert visitor.each(".slider[aria-label=step]", "it.min") == ["1"]  # A step of 0 would end the run.
        visitor.type("[name=step]", "2.5", Keys.ENTER)
        visitor.sees(".control .problem", "Not applied")
        frames = run.stats().frames
        visitor.until(
            lambda: run.stats().frames > frames + 4 and visitor.each("[name=step]", "it.value") == ["3"]
        )


def test_a_refusal_stays_with_its_camera_and_a_lost_run_is_put_in_words(visitor):
    with visiting(visitor) as (run, _):
        visitor.open_camera("gate")
        visitor.type("[name=score]", "5", Keys.ENTER)
        visitor.sees(".control .problem", "from 0 to 1")
        visitor.click("#back")
        visitor.open_camera("yard")
        assert visitor.text(".control .problem") == ""
        run.remove_source("yard")
        visitor.sees("#missing", "no camera named yard")
        visitor.until(lambda: visitor.text("#params") == "")
        visitor.click("#back")
        visitor.find("[name=score]")
    visitor.type("[name=score]", "0.1", Keys.ENTER)
    visitor.until(lambda: visitor.text(".control .problem") == "Not applied: the run cannot be reached")


def test_a_value_whose_answer_was_lost_is_not_called_unapplied(visitor):
    lose = """const real = fetch;
        fetch = (url, sent) => real(url, sent).then((it) => url.startsWith("params") ? Promise.reject() : it)"""
    with visiting(visitor) as (_, values):
        visitor.browser.execute_script(lose)
        visitor.type("[name=level]", "7", Keys.ENTER)
        settle(visitor, values)
        visitor.until(lambda: visitor.each(".control .problem", "it.textContent") == [""] * 3)
        assert values() == [7, 7, 7]


def test_on_a_phone_the_picture_stays_in_view_beside_each_control(visitor):
    def is_on_top(selector):
        middle = "const box = it.getBoundingClientRect(); const at = [box.x + box.width / 2, box.y + box.height / 2]"
        return visitor.each(selector, f"{{{middle}; return it.contains(document.elementFromPoint(...at))}}")[
            0
        ]

    with visiting(visitor, PHONE):
        for opens in (False, True):
            if opens:
                visitor.open_camera("gate")
            for name in ("level", "score"):
                visitor.each(f"[name={name}]", "it.scrollIntoView({block: 'end'})")
                assert is_on_top(f"[name={name}]") and is_on_top(".camera:not([hidden]) .screen")
