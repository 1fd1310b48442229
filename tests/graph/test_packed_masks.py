import itertools
import json
import pickle

import msgpack
import numpy as np
import pytest

from aclflow import Graph, GraphError, Masks
from aclflow import nodes as n
from aclflow.io.feeds.arrays import BadMessage, masks_fields, masks_from


def examples(height=23, width=70):
    random = np.random.default_rng(0)
    dense = random.random((6, height, width)) < 0.5
    dense[0], dense[1] = False, True
    dense[2, :5], dense[2, :, :37], dense[3, :, 64:] = False, False, False
    dense[4, [0, -1]] = True  # its runs go on from one column to the next
    return dense


def runs_of(mask):
    counts = [len(list(run)) for _, run in itertools.groupby(mask.T.ravel())]
    return {"size": list(mask.shape), "counts": [0] * int(mask[0, 0]) + counts}


def test_it_behaves_as_its_array():
    masks = Masks(dense := examples())
    assert (masks.shape, masks.dtype, len(masks)) == (dense.shape, bool, 6)
    assert np.asarray(masks).dtype == bool
    for key in (
        np.s_[:],
        2,
        -1,
        np.s_[::-2],
        [3, 3, 0],
        np.arange(6) % 2 == 0,
        np.s_[:0],
        np.s_[2, 4:],
        None,
    ):
        assert np.array_equal(masks[key], dense[key])
    assert isinstance(masks[1:], Masks)
    assert np.array_equal(list(masks), dense)
    assert np.array_equal(masks.sum((1, 2)), dense.sum((1, 2)))
    assert np.array_equal(~masks & dense[4], ~dense & dense[4])
    assert np.array_equal(pickle.loads(pickle.dumps(masks)), dense)
    with pytest.raises(IndexError):
        masks[6]
    with pytest.raises(ValueError, match="read-only"):
        masks.fill(0)
    with pytest.raises(ValueError, match="read-only"):
        masks |= dense
    with pytest.raises(GraphError, match="objects, height, width"):
        Masks(dense[0])


@pytest.mark.parametrize("size", [(23, 70), (1, 64), (9, 1)])
def test_run_lengths_are_cocos(size):
    dense = examples(*size)
    assert Masks(dense).run_lengths() == list(map(runs_of, dense))


def test_it_is_small_in_a_pickle():
    dense = np.zeros((5, 1080, 1920), bool)
    dense[:, 100:300, 500:600] = True
    assert len(pickle.dumps(Masks(dense))) < 20_000


def test_results_and_recordings_keep_masks(tmp_path):
    given = [examples(), examples()[:0], examples(700, 900)[4:5]]
    masks = n.map(lambda k: Masks(given[k]), n.frames(range(3)))
    sinks = [
        n.write_jsonl(tmp_path / "a.jsonl", {"masks": masks}, images=False),
        n.record(tmp_path / "packed.msgpack", {"masks": masks}),
        n.record(tmp_path / "lists.msgpack", {"masks": masks}, arrays="lists"),
    ]
    with Graph(*sinks, masks=masks).run("cpu") as run:
        lines = [frame.to_dict(images=False) for frame in run]
    expected = [list(map(runs_of, each)) for each in given]
    assert [line["masks"] for line in lines] == expected
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())) == lines
    with (tmp_path / "lists.msgpack").open("rb") as file:
        assert [each["masks"] for each in msgpack.Unpacker(file) if "masks" in each] == expected
    with Graph(masks=n.replay(tmp_path / "packed.msgpack")["masks"]).run("cpu") as run:
        replayed = [frame["masks"] for frame in run]
    for actual, dense in zip(replayed, given, strict=True):
        assert isinstance(actual, Masks)
        assert np.array_equal(actual, dense)


def test_a_message_whose_masks_disagree_with_themselves_is_refused():
    fields = masks_fields(Masks(examples()))
    assert np.array_equal(masks_from(fields), examples())
    regions, words = fields[b"regions"], fields[b"words"]
    for key, values in {
        b"size": [None, [23], [23, 69], [23.0, 70], [1 << 20, 1 << 20]],
        b"regions": [None, regions[:-1], regions - 1, regions[:, ::-1], regions.astype("f4"), regions[0]],
        b"words": [None, words[1:], words.astype("u1")],
    }.items():
        for value in values:
            with pytest.raises(BadMessage, match="masks that are not valid"):
                masks_from(fields | {key: value})
