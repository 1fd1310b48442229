"""The ONNX importer, from a file's bytes to a run on NumPy. The seeds are ONNX's backend cases.

The limits on tensors are lowered, so that whatever takes much memory or time has escaped them.
"""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime  # noqa: F401 (it is loaded before memory is capped)
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from aclflow import Graph
from aclflow import nodes as n
from aclflow.graph import limits
from aclflow.importer.table import TABLE
from aclflow.nodes.detection.model import open_model
from tests.support.onnx_support import backend_cases

from . import refusals

LOWERED = {"MAX_BYTES": 1 << 19, "MAX_ELEMENTS": 1 << 18, "MAX_FOLDED_BYTES": 1 << 24}
FOLDER = tempfile.TemporaryDirectory()
INTEGERS = [
    *range(-4, 9),
    16,
    63,
    200,
    4097,
    65536,
    (1 << 24) - 1,
    (1 << 31) - 1,
    1 << 32,
    1 << 62,
    -(1 << 63),
]
FLOATS = [0.0, -1.0, 0.5, 1.0, 2.0, 1e-9, 300.0, 1e7, 1e38, np.inf, np.nan]
WORDS = "SAME_UPPER SAME_LOWER VALID NOTSET nearest linear cubic reflect wrap edge constant max align_corners"
WORDS += " tf_crop_and_resize not_larger CRD LEFT ii->i i,j->ij ../x /x model.onnx"
OPERATORS = sorted({*TABLE, *(each.name for each in onnx.defs.get_all_schemas() if not each.domain)})
WRITTEN = """<ir_version: 10, opset_import: ["": 21, "local": 1]>
g (float[N, 3] x) => (float[N, 3] y) <int64 six = {6}, int64[2] sides = {2, 3}> {
    size = Size(x)  full = Equal(size, six)  ones = ConstantOfShape<value = float[1] {1}>(sides)
    y = If(full) <
        then_branch = a () => (float[N, 3] one) { one = local.Twice<slope = 0.5>(x, ones) },
        else_branch = b () => (float[N, 3] two) { two = Softmax(x) }>
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <slope> (p, q) => (r) {
    t = local.Once<slope: float = @slope>(p, q)  r = local.Once<slope: float = @slope>(t, q)
}
<domain: "local", opset_import: ["": 21]>
Once <slope> (p, q) => (r) { t = Mul(p, q)  r = LeakyRelu<alpha: float = @slope>(t) }"""


def seeds(cases=None):
    """Each small case with its first input as a stream, and a few with none."""
    found = [onnx.parser.parse_model(WRITTEN)]
    for group in (cases or backend_cases()).values():
        for number, (_, serialized, inputs, *_) in enumerate(group[:8]):
            model = onnx.load_model_from_string(serialized)
            model.ir_version = 10
            for declared, array in list(zip(model.graph.input, inputs, strict=True))[number % 3 != 1 :]:
                model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
            model.graph.input.append(helper.make_tensor_value_info("unread", TensorProto.FLOAT, [1]))
            found.append(model)
    return [data for model in found if len(data := model.SerializeToString()) < 4096]


def _edit_list(items, random, choices):
    if not items or random.random() < 0.15:
        items.append(random.choice(choices))
    elif random.random() < 0.15:
        items.pop()
    elif random.random() < 0.25:
        items[:] = [random.choice(choices)] * len(items)
    else:
        items[random.randrange(len(items))] = random.choice(choices)


def _edit_attribute(model, node, random):
    schema = onnx.defs.get_schema(node.op_type)
    name, declared = random.choice(sorted(schema.attributes.items()))
    attribute = next((each for each in node.attribute if each.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=int(declared.type))
    if attribute.type == AttributeProto.INT:
        attribute.i = random.choice(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = random.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = random.choice(WORDS.split()).encode()
    elif attribute.type == AttributeProto.INTS:
        for _ in range(1 if attribute.ints else random.choice([1, 2, 4])):
            _edit_list(attribute.ints, random, INTEGERS)
    elif attribute.type == AttributeProto.FLOATS:
        _edit_list(attribute.floats, random, FLOATS)


def _edit_values(model, node, random):
    tensor = random.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor)
    values = array.ravel().tolist()
    _edit_list(values, random, FLOATS if array.dtype.kind == "f" else INTEGERS)
    dtype = array.dtype if random.random() < 0.9 else random.choice(["f2", "f4", "f8", "i4", "i8", "u1", "?"])
    made = np.array(values).astype(dtype).reshape(array.shape if len(values) == array.size else -1)
    tensor.CopyFrom(numpy_helper.from_array(made, tensor.name))


def _edit_input(model, node, random):
    tensor = random.choice(model.graph.input).type.tensor_type
    if random.random() < 0.3:
        tensor.elem_type = random.randrange(27)
    else:
        sides = [side.dim_value or "any" for side in tensor.shape.dim]
        _edit_list(sides, random, [*INTEGERS, "any", "any"])
        tensor.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, sides).tensor_type)


def _make_of_a_shape(model, node, random):
    """A constant becomes one that is filled in, or sparse, which can be of any size at no cost to the file."""
    graph = model.graph
    tensor = graph.initializer.pop(random.randrange(len(graph.initializer)))
    _edit_list(sides := list(tensor.dims), random, INTEGERS)
    one = helper.make_tensor(tensor.name, tensor.data_type, [1], [1])
    if random.random() < 0.2:
        place = numpy_helper.from_array(np.zeros(1, np.int64))
        graph.sparse_initializer.append(helper.make_sparse_tensor(one, place, sides))
    else:
        graph.initializer.append(numpy_helper.from_array(np.array(sides, np.int64), f"{tensor.name}_"))
        graph.node.insert(
            0, helper.make_node("ConstantOfShape", [f"{tensor.name}_"], [tensor.name], value=one)
        )
    kept = [each for each in graph.input if each.name != tensor.name]
    del graph.input[:]
    graph.input.extend(kept)


def _names(model):
    graph = model.graph
    return [each.name for each in (*graph.input, *graph.initializer)] + [
        e for k in graph.node for e in k.output
    ]


def _rewire(model, node, random):
    _edit_list(random.choice([node.input, node.input, node.output]), random, ["", "new", *_names(model)])


def _rename(model, node, random):
    node.domain, _, node.op_type = random.choice(OPERATORS).rpartition(".")
    node.ClearField("attribute")
    if all(each.domain != node.domain for each in model.opset_import):
        model.opset_import.add(domain=node.domain, version=1)


def _append(model, node, random):
    output = model.graph.output[0]
    inputs = [output.name, *random.choices(_names(model), k=random.choice([0, 0, 1, 1, 2]))]
    output.name += "+"
    output.type.tensor_type.ClearField("shape")
    _rename(model, model.graph.node.add(input=inputs, output=[output.name]), random)


def _edit_version(model, node, random):
    random.choice(model.opset_import).version = random.randrange(1, 32)


def _move_outside(model, node, random):
    tensor = random.choice(model.graph.initializer)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=random.choice(WORDS.split()[-3:]))
    tensor.external_data.add(key=random.choice(["offset", "length"]), value=str(random.choice(INTEGERS)))


EDITS = {_edit_attribute: 8, _edit_values: 6, _edit_input: 5, _make_of_a_shape: 3, _append: 2, _rewire: 1}
EDITS |= {_rename: 1, _edit_version: 1, _move_outside: 0.3}


def mutated(data, random):
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        return data
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for edit in random.choices(list(EDITS), EDITS.values(), k=random.choice([1, 2, 2, 3])):
        try:
            with np.errstate(all="ignore"):
                edit(model, random.choice(nodes), random)
        except Exception:  # the model has no such part, or one that is damaged already
            continue
    return model.SerializeToString()


def takes(data):
    path = Path(FOLDER.name, "model.onnx")
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with mock.patch.multiple(limits, **LOWERED), refusals():
        examples = {str(k): each.example(5) for k, each in enumerate(open_model(path).inputs)}
        outputs = n.onnx(path, *map(n.input, examples))
        for each in examples.values():
            limits.check_size(each.shape, each.dtype)
        arrays = {name: np.ones(each.shape, each.dtype) for name, each in examples.items()}
        Graph(**{str(k): s for k, s in enumerate(outputs.values())}).apply(
            device="cpu", strict=True, **arrays
        )
        return True
    return False
