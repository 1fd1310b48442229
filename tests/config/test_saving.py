"""Saving the live page's values into a site file."""

import errno
import os
import random
import tomllib
from contextlib import contextmanager

import numpy as np
import pytest

from aclflow import GraphError
from aclflow.config.applying import RunningSite
from aclflow.config.editing import Editor, put
from aclflow.config.loading import SiteFile
from aclflow.config.saving import tidy
from aclflow.config.site import Site
from tests.config.test_site_reload import HEAD, TRIANGLE, camera, watching
from tests.support import footage
from tests.support.cameras import wait_until
from tests.support.sites import PIPELINE

CORNERS, OTHER = [[0, 0], [1, 0], [0, 1]], [[0.25, 0], [1, 0], [1, 1], [0, 1]]
NAMES = ['a "b"', "a.b", "two\nlines", "it's # = [x]", "back\\slash", "入口", "🚪", "\x7f\u2028", "é"]


def state(executor, cameras="ab"):
    return [
        {each.name: (each.value, sorted(each.differing)) for each in executor.controls(c)}
        for c in (None, *cameras)
    ]


@contextmanager
def started(file, **options):
    site = Site(SiteFile(file, **options))
    with site.run() as run:
        yield RunningSite(site, run), run._executor


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(PIPELINE)
    footage.make(tmp_path / "64.mp4", [0] * 50, size=(48, 64), rate=50)
    (tmp_path / "site.toml").write_text(HEAD + camera("a", "params.level = 3") + camera("b"))
    return tmp_path / "site.toml"


def test_a_run_that_is_still_starting_has_its_file_and_keeps_a_change(file):
    site = Site(SiteFile(file))
    with site.run() as run:
        executor = run._executor
        assert executor.settings_file.unsaved() == ()
        executor.adjust({"level": 9}, None, keeps_own=True)
        RunningSite(site, run)
        assert [each["level"][0] for each in state(executor)] == [9, 3, 9]
        assert executor.settings_file.unsaved() == (("level", None),)


def save_and_restart(folder, **run):
    text = f"zones.all = {TRIANGLE}  # the yard\n" + camera("a", "params.level = 3  # windy") + camera("b")
    with watching(folder, text, **run) as site:
        executor, files = site.run._executor, set(folder.iterdir())
        settings = executor.settings_file
        assert (settings.name, settings.unsaved()) == ("site.toml", ())
        executor.adjust({"level": 0.1 + 0.2, "own": 8.0}, None, keeps_own=True)
        executor.share(["level"], "a")
        executor.adjust({"zones": {}}, "a")
        executor.adjust({"zones": {"front door": OTHER}, "level": 4}, "b")
        assert set(settings.unsaved()) == {
            ("level", None),
            ("own", None),
            *((name, each) for name in ("level", "zones") for each in "ab"),
        }
        settings.save()
        assert (settings.unsaved(), site.running.reload(), settings.unsaved()) == ((), [], ())
        assert set(folder.iterdir()) == files
        site.until("b", level=4, own=8, zones=["front door"])
        executor.adjust({"level": 0.3}, None, keeps_own=True)
        before = state(executor)
    assert site.file.read_text() == (
        f"{HEAD}zones.all = {TRIANGLE}  # the yard\nparams.level = 0.3\nparams.own = 8\n"
        + camera("a", "zones = {}\n# windy")
        + camera("b", f'params.level = 4\nzones."front door" = {OTHER}\n')
    )
    with started(site.file) as (_, executor):
        assert state(executor) == before


@pytest.mark.parametrize("run", [{}, {"processes": 1}], ids=["one process", "workers"])
def test_saved_values_outlast_a_reload_and_a_restart(tmp_path, run):
    save_and_restart(tmp_path, **run)


def test_discarding_brings_back_the_files_values(file):
    with started(file) as (_, executor):
        before = state(executor)
        executor.adjust({"level": 9, "zones": {"x": CORNERS}}, None)
        executor.adjust({"own": 1}, "b")
        executor.settings_file.discard()
        assert (state(executor), executor.settings_file.unsaved()) == (before, ())


def test_edits_on_disk_are_kept_and_a_later_reload_applies_them(file):
    with started(file) as (running, executor):
        executor.adjust({"own": 8}, "a")
        file.write_text(
            HEAD + "params.level = 5\n" + camera("a", "params.level = 6") + camera("b") + camera("c")
        )
        executor.settings_file.save()
        assert executor.settings_file.unsaved() == ()
        assert running.reload() == ["added c", "set level for all cameras", "set level for a"]
        assert state(executor)[1] == {"level": (6, ["a"]), "zones": ({}, []), "own": (8, ["a"])}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("level = 3", "level = 4", r"cameras\.a\.params\.level: it has been changed in the file too"),
        ("level = 3", "level = ", "line 7"),
        ("level = 3", "levle = 3", "no such argument"),
        ("cameras.a", "cameras.c", "no longer in the file"),
        ("mine.py:echo", "motion", "not the one that is running"),
    ],
)
def test_a_broken_file_or_a_conflict_is_refused(file, old, new, words):
    with started(file) as (_, executor):
        executor.adjust({"level": 9, "own": 1}, "a")
        file.write_text(text := file.read_text().replace(old, new))
        with pytest.raises(GraphError, match=words):
            executor.settings_file.save()
        assert (file.read_text(), len(executor.settings_file.unsaved())) == (text, 2)


def test_a_failure_to_write_loses_nothing(file, monkeypatch):
    def failing(number):
        def fail(*_, **__):
            raise OSError(number, os.strerror(number))

        return fail

    with started(file) as (_, executor):
        executor.adjust({"level": 9}, "a")
        text, files = file.read_text(), set(file.parent.iterdir())

        def refused(words):
            with pytest.raises(GraphError, match=words):
                executor.settings_file.save()
            assert (file.read_text(), set(file.parent.iterdir())) == (text, files)
            assert executor.settings_file.unsaved() == (("level", "a"),)

        for function, number, words in [
            ("os.fsync", errno.ENOSPC, "Free some space"),
            ("tempfile.mkstemp", errno.EROFS, "StateDirectory"),
            ("tempfile.mkstemp", errno.EACCES, "its folder"),
            ("pathlib.Path.replace", errno.EBUSY, "mount the file's folder"),
        ]:
            with monkeypatch.context() as patch:
                patch.setattr(function, failing(number))
                refused(words)
        with monkeypatch.context() as patch:
            patch.setattr(Editor, "text", text.replace("64.mp4", "96.mp4").replace("= 3", "= 9"))
            refused("layout could not be kept")
        file.chmod(0o444)
        refused("read-only")
        file.chmod(0o644)
        executor.settings_file.save()
        assert file.read_text() == text.replace("= 3", "= 9")


def test_a_link_a_mode_and_an_owner_stay_and_no_override_is_written(file):
    (link := file.with_name("link.toml")).symlink_to(file.name)
    file.write_text(text := camera("a", "params.level = 3"))
    file.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(file, 1234, 1235)
    before = file.stat()
    with started(link, pipeline=f"{file.parent}/mine.py:echo", run={"device": "cpu"}) as (_, executor):
        executor.adjust({"level": 2.5}, None, keeps_own=True)
        executor.settings_file.save()
    after = file.stat()
    assert link.is_symlink()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert file.read_text() == "params.level = 2.5\n" + text


@pytest.mark.parametrize(
    ("encoding", "mark", "ending"),
    [
        ("utf-8", "", "\n"),
        ("utf-8", "\ufeff", "\r\n"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("utf-16-be", "\ufeff", "\r"),
        ("cp1252", "", "\r\n"),
    ],
)
def test_any_name_is_saved_in_the_files_own_encoding(file, encoding, mark, ending):
    text = mark + "# Die Kameras für das Gebäude an der Straße\n" + file.read_text().rstrip()
    file.write_bytes(data := text.replace("\n", ending).encode(encoding))
    zones = dict.fromkeys(NAMES, CORNERS)
    with started(file) as (running, executor):
        executor.adjust({"zones": zones}, "b")
        executor.settings_file.save()
        assert running.reload() == []
    assert file.read_bytes().startswith(data)
    added = file.read_bytes()[len(data) :].decode(encoding)
    assert len(added.split(ending)) == len(NAMES) + 1
    assert ("入口" in added) == (encoding != "cp1252")
    assert SiteFile(file).load().config.cameras["b"].zones == zones


@pytest.mark.parametrize("run", [{}, {"processes": 1}], ids=["one process", "workers"])
def test_a_camera_that_has_failed_keeps_its_values(file, run):
    file.with_name("bad.mp4").write_text("no video")
    file.write_text(text := HEAD + camera("a") + '[cameras.b]\nurl = "bad.mp4"\nparams.level = 3\n')
    with started(file, run=run) as (running, executor):
        wait_until(lambda: "failed" in [each.state for each in executor.stats().sources.values()])
        assert executor.settings_file.unsaved() == ()
        executor.adjust({"own": 8}, "b")
        assert running.reload() == ["reopened b"]
        assert executor.settings_file.unsaved() == (("own", "b"),)
        executor.settings_file.save()
    assert file.read_text() == text + "params.own = 8\n"


def test_a_file_keeps_to_an_annotation_of_int(file):
    file.with_name("mine.py").write_text(PIPELINE.replace("level: float", "level: int"))
    file.write_text(HEAD + "params.level = 2.0\n" + camera("a", "params.level = 3.0") + camera("b"))
    with started(file) as (_, executor):
        assert [repr(each["level"][0]) for each in state(executor)] == ["2", "3", "2"]
    file.write_text(file.read_text().replace(".0", ".5"))
    with pytest.raises(
        GraphError, match=r"(?s)params\.level: level=2\.5 .*whole.*cameras\.a\.params\.level: level=3"
    ):
        Site(SiteFile(file))


def test_numbers_are_written_tidily():
    assert (
        repr(tidy([0.1 + 0.2, 1 - 0.9, 2.0, np.float32(0.1), True, 1e-7]))
        == "[0.3, 0.1, 2, 0.1, True, 1e-07]"
    )


STYLES = [
    """# 1
[params]  # 2
level = 1  # 3

# 4
[cameras.a]
url = 'x'
zones.one = [  # 5
  [0, 0],  # 6
  [1, 0],
  [0, 1],
]
pace = true
zones."t.wo" = [[0, 0], [1, 0], [0, 1]]  # 7
[run]
device = "cpu"
[cameras.b]
url = "y # no comment"
""",
    """zones = { one = [[0, 0], [1, 0], [0, 1]] }  # 1
[cameras]
a = { url = 'x', params = { level = 1 }, zones = {} }  # 2
b = { url = "y", params.level = 2, zones.one = [[0, 0], [1, 0], [0, 1]], params.own = 1 }  # 3
""",
    """cameras.a.url = 'x'  # 1
params.label = '''
[zones]
level = 1'''
[cameras.b]
  url = 'y'
  [cameras.b.params]  # 2
    level = 1
[zones]  # 3
one = [[0, 0], [1, 0], [0, 1]]
[cameras.b.zones]
  # 4
  one = [[0, 0], [1, 0], [0, 1]] # 5""",
]


def without_empty_params(tables):
    return {
        name: without_empty_params(each) if isinstance(each, dict) else each
        for name, each in tables.items()
        if (name, each) != ("params", {})
    }


@pytest.mark.parametrize("original", STYLES, ids=["dotted", "inline", "tables"])
def test_any_edits_give_the_right_values_and_keep_the_comments(original):
    chance = random.Random(0)
    for _ in range(40):
        text, wanted = original, tomllib.loads(original)
        for _ in range(3):
            editor = Editor(text, escapes=chance.random() < 0.5)
            for place in chance.sample([(), ("cameras", "a"), ("cameras", "b")], 2):
                names = chance.sample(["one", "t.wo", *NAMES[:6]], chance.randrange(4))
                zones = {name: chance.choice([CORNERS, OTHER]) for name in names}
                for key, value in ((("zones",), zones), (("params", chance.choice(["level", "own"])), 2.5)):
                    value = None if chance.random() < 0.3 else value
                    editor.set(place + key, value)
                    put(wanted, place + key, value)
            text = editor.text
            assert without_empty_params(tomllib.loads(text)) == without_empty_params(wanted), text
        assert all((f"# {n}" in text) == (f"# {n}" in original) for n in range(1, 8)), text


def test_an_edit_changes_only_its_own_characters():
    for text, key, value, old, new in [
        (STYLES[0], ("params", "level"), 2, "level = 1", "level = 2"),
        (STYLES[0], ("params", "own"), 2, "# 3\n", "# 3\nown = 2\n"),
        (STYLES[0], ("cameras", "a", "zones", "one"), [[0.5, 0], *CORNERS[1:]], "[0, 0],  #", "[0.5, 0],  #"),
        (STYLES[1], ("cameras", "a", "params", "level"), 7, "{ level = 1 }", "{ level = 7 }"),
        (STYLES[1], ("cameras", "b", "params", "level"), 7, "level = 2", "level = 7"),
        (STYLES[2], ("cameras", "b", "params", "own"), 2, "    level = 1\n", "    level = 1\n    own = 2\n"),
    ]:
        editor = Editor(text)
        editor.set(key, value)
        assert editor.text == text.replace(old, new)
