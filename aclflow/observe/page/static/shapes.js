// The open camera's lines and zones: their list with live counts, and the params that editing them changes.

import { $, list, number, write } from "./common.js";
import { Overlay } from "./overlay.js";
import { screenOf } from "./pictures.js";
import { change } from "./requests.js";

const KINDS = {
  lines: { noun: "line", isLine: true, holds: "named" },
  zones: { noun: "zone", isLine: false, holds: "named" },
  polygons: { noun: "polygon", isLine: false, holds: "list" },
  line: { noun: "line", isLine: true, holds: "one" },
  polygon: { noun: "polygon", isLine: false, holds: "one" },
};
const HINTS = {
  closed: "Open a camera to draw on its picture.",
  waiting: "You can draw once this camera has a picture.",
  idle: "",
  drawingLine: "Drag across the picture, or tap the line's two ends.",
  drawingPolygon: "Tap each corner, and then the first one again.",
  line: 'Drag the line or its ends. The arrow points the way that counts as "in".',
  polygon: "Drag the shape or a corner. Drag a small dot to add a corner.",
};

let camera = null;
let params = []; // those that hold shapes
let counts = null;
let drawnFor = null; // the name of the param that a new shape goes into
let history = []; // for Undo, what each param was before an edit

const idOf = (param, key) => JSON.stringify([param.name, key]);
const paramNamed = (name) => params.find((param) => param.name === name);
const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const report = (problem) => write($("#shapes > .problem"), problem && `Not applied: ${problem}`);

// Returns a param's shapes as [key, points] pairs, whatever form its value has.
function entriesOf({ kind, value }) {
  const { holds } = KINDS[kind];
  if (holds === "named") return Object.entries(value);
  return holds === "list" ? [...value.entries()] : value.length ? [[0, value]] : [];
}

function setEntries(param, entries) {
  const { holds } = KINDS[param.kind];
  const all = entries.map(([, points]) => points);
  history.push({ name: param.name, value: param.value, is_own: param.is_own });
  const step = history.at(-1);
  setValue(param, holds === "named" ? Object.fromEntries(entries) : holds === "list" ? all : all[0]).then((isApplied) => {
    if (isApplied) return;
    history = history.filter((each) => each !== step);
    Object.assign(param, step);
  });
}

async function setValue(param, value) {
  const source = camera;
  Object.assign(param, { value, is_own: true });
  render();
  const key = JSON.stringify([source, param.name]);
  const problem = await change(key, "params", { query: { source }, body: { [param.name]: value } });
  if (source === camera) report(problem);
  return !problem;
}

function share(name) {
  const [source, param] = [camera, paramNamed(name)];
  Object.assign(param, { value: param.shared, is_own: false });
  render();
  change({}, "share", { query: { source }, body: { names: [name] } }).then((problem) => source === camera && report(problem));
}

const scaleOf = (param) => (param.in_fractions ? [1, 1] : screenOf(camera).size);
const toFractions = (param, points) => points.map((point) => point.map((each, axis) => each / scaleOf(param)[axis]));
const fromFractions = (param, points) =>
  points.map((point) => point.map((each, axis) => Number((each * scaleOf(param)[axis]).toFixed(param.in_fractions ? 4 : 1))));

// Replaces one shape of a param by the [key, points] pairs that `replace` returns for it.
function edit(id, replace) {
  const param = paramNamed(JSON.parse(id)[0]);
  setEntries(param, entriesOf(param).flatMap((entry) => (idOf(param, entry[0]) === id ? replace(...entry, param) : [entry])));
}

function addShape(points) {
  const param = paramNamed(drawnFor);
  const { noun, holds } = KINDS[param.kind];
  const entries = holds === "one" ? [] : entriesOf(param);
  let key = entries.length;
  if (holds === "named") for (let k = 1; Object.hasOwn(param.value, (key = `${noun} ${k}`)); k += 1);
  setEntries(param, [...entries, [key, fromFractions(param, points)]]);
  overlay.select(idOf(param, key));
}

function rename(id, name) {
  const [paramName, key] = JSON.parse(id);
  const param = paramNamed(paramName);
  if (name === key || !param) return;
  if (!name) return report("type a name");
  if (Object.hasOwn(param.value, name)) return report(`there is already a ${KINDS[param.kind].noun} named ${name}`);
  if (overlay.selected === id) overlay.selected = idOf(param, name);
  edit(id, (_, points) => [[name, points]]);
}

const overlay = new Overlay({
  onEdit: ({ id, points }) => edit(id, (key, _, param) => [[key, fromFractions(param, points)]]),
  onDrawn: addShape,
  onChange: render,
});

function countOf(param, key) {
  const { isLine, holds, noun } = KINDS[param.kind];
  const all = counts?.[isLine ? "lines" : "zones"] ?? {};
  const name = holds === "named" ? key : noun === "line" ? "line" : "zone";
  if (holds === "list" || !Object.hasOwn(all, name) || (holds === "one" && param.name !== name)) return "";
  return isLine ? `${number(all[name].in)} in · ${number(all[name].out)} out` : `${number(all[name])} inside`;
}

const showRows = list($("#shape-list"), $("#shape"), {
  key: (row) => JSON.stringify([row.camera, row.id]),
  create(element, row) {
    const input = $("input", element);
    const { id, label, holds, isLine } = row;
    Object.assign(input, { value: label, readOnly: holds !== "named" });
    element.dataset.kind = isLine ? "line" : "zone";
    $(".reverse", element).hidden = !isLine;
    $(".delete", element).hidden = holds === "one";
    element.onclick = input.onfocus = (event) => void (event.target.closest("button") || overlay.select(id));
    $(".reverse", element).onclick = () => edit(id, (key, points) => [[key, points.toReversed()]]);
    $(".delete", element).onclick = () => edit(id, () => []);
    input.onkeydown = (event) => {
      if (event.key === "Escape") input.value = label;
    };
    input.onchange = () => {
      const typed = input.value.trim();
      input.value = label;
      // Removing a field that has the focus fires this too, and the list must not change while it is being updated.
      queueMicrotask(() => row.camera === camera && rename(id, typed));
    };
  },
  update(element, { id, count }) {
    element.classList.toggle("selected", id === overlay.selected);
    write($(".count", element), count);
  },
});

const showAdders = list($("#shape-adders"), $("#shape-adder"), {
  create(element, { name, kind }) {
    $(".add", element).onclick = () => {
      drawnFor = name;
      report("");
      overlay.startDrawing(KINDS[kind].isLine);
    };
    $(".share", element).onclick = () => {
      history.push({ ...paramNamed(name) });
      share(name);
    };
  },
  update(element, param) {
    const { noun, holds } = KINDS[param.kind];
    const adding = param.name === param.kind ? `Add a ${noun}` : `Add to ${param.name}`;
    write($(".add", element), holds === "one" ? `Redraw ${param.name}` : adding);
    write($(".share", element), `Use the shared ${param.name}`);
    $(".share", element).hidden = !param.is_own || !Object.keys(param.shared).length;
  },
});

function rowsOf(param) {
  const { isLine, holds } = KINDS[param.kind];
  return entriesOf(param).map(([key, points]) => ({
    camera,
    holds,
    isLine,
    id: idOf(param, key),
    label: holds === "named" ? key : holds === "list" ? `${param.name} ${key + 1}` : param.name,
    points: toFractions(param, points),
    count: countOf(param, key),
  }));
}

function hintOf(canDraw) {
  if (!canDraw) return camera === null ? "closed" : "waiting";
  if (overlay.draft) return overlay.draft.isLine ? "drawingLine" : "drawingPolygon";
  return !overlay.shape ? "idle" : overlay.shape.isLine ? "line" : "polygon";
}

function render() {
  const screen = camera !== null && params.length ? screenOf(camera) : undefined;
  const canDraw = Boolean(screen?.size);
  const rows = canDraw ? params.flatMap(rowsOf) : [];
  overlay.attach(canDraw ? screen.element : null);
  if (!overlay.isDragging) overlay.shapes = rows.map(({ id, isLine, points }) => ({ id, isLine, points }));
  overlay.render();
  $("#shapes").hidden = !params.length;
  $("#shapes .unsaved").hidden = !params.some((param) => param.is_unsaved);
  showRows(rows);
  showAdders(canDraw && !overlay.draft ? params : []);
  write($("#shape-hint"), HINTS[hintOf(canDraw)]);
  $("#finish").hidden = !overlay.draft || overlay.draft.isLine;
  $("#finish").disabled = !(overlay.draft?.points.length >= 3);
  $("#cancel").hidden = !overlay.draft;
  $("#remove-corner").hidden = !overlay.canRemoveCorner;
  $("#undo").hidden = !history.length || Boolean(overlay.draft);
}

// Shows the shapes among `allParams`, which are those of `name`, or the shared ones if that is null.
export function showShapes(allParams, name, latestCounts) {
  if (name !== camera) forgetShapes();
  // Undo sets a whole param, so it would also take back what another viewer, a reload or Discard has done since.
  for (const { name, value } of allParams) {
    if (!isSame(value, paramNamed(name)?.value)) history = history.filter((step) => step.name !== name);
  }
  [camera, params, counts] = [name, allParams.filter((param) => param.kind in KINDS), latestCounts];
  render();
}

export function forgetShapes() {
  [camera, params, history] = [null, [], []];
  report("");
  overlay.select(null);
}

export const escapeShapes = () => overlay.escape();

$("#finish").onclick = () => overlay.finishDrawing();
$("#cancel").onclick = () => overlay.select(null);
$("#remove-corner").onclick = () => overlay.removeCorner();
$("#undo").onclick = () => {
  const { name, value, is_own } = history.pop();
  overlay.select(null);
  is_own ? setValue(paramNamed(name), value) : share(name);
};
