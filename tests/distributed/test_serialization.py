"""Graphs that have been pickled for a worker, and rebuilt in this process."""

import pickle

import pytest

from aclflow import Graph, Param, pipelines
from aclflow import nodes as n
from aclflow.distributed.messages import WorkerGraph
from aclflow.distributed.serialization import pack, pack_graph
from aclflow.graph.records import DETECTION
from aclflow.ir.expr import X
from tests.support import finish


def copy_of(graph):
    copy = Graph(unused=n.pattern())
    copy._checked = pickle.loads(pack_graph(WorkerGraph(graph._checked, None, []), "cpu"))().graph
    return copy


@pytest.mark.parametrize("name", ["edges", "flow", "motion", "stabilize"])
def test_a_pipelines_copy_gives_the_same_results(name):
    graph = Graph(**getattr(pipelines, name)(n.pattern(width=160, height=120, count=4)))
    expected, copied = ([frame.to_dict() for frame in finish(each)[0]] for each in (graph, copy_of(graph)))
    assert len(copied) == 4 and copied == expected


def test_a_long_chain_keeps_its_order_and_its_one_param():
    s, step = n.input("image"), Param(1)
    for _ in range(3000):
        s = n.add(s, step)
    copy = copy_of(Graph(s=s))._checked
    assert len(copy.params) == 1 and [node.chain for node in copy.nodes] == list(range(1, 3002))
    assert copy.nodes[0].serial > s._port.node.serial


def test_what_the_compiler_compares_by_identity_keeps_it():
    closure = pipelines.motion(n.input("image"))["boxes"]._port.node.operation.define.args[0]
    copy, column, records = pickle.loads(pack("it", (closure, X + 1, DETECTION)))
    assert copy is not closure and copy.__globals__ is closure.__globals__
    assert column is X + 1 and records == DETECTION
