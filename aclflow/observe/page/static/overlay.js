// Draws lines and polygons over a picture, and turns what a mouse, a finger or the keyboard does there into edits.
// A shape is { id, isLine, points }, with points in fractions of the picture.

import { $ } from "./common.js";

const svg = $("#overlay");
const DRAG = 5; // pixels that a pointer must move before a press becomes a drag
const REACH = 16; // pixels within which a press hits a corner
const ARROW_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, low = 0, high = 1) => Math.min(high, Math.max(low, value));
const middle = ([ax, ay], [bx, by]) => [(ax + bx) / 2, (ay + by) / 2];

function add(tag, attributes) {
  const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Returns the points moved together, as far as they stay within the picture.
function moved(points, by) {
  const [dx, dy] = by.map((distance, axis) => {
    const places = points.map((point) => point[axis]);
    return clamp(distance, Math.min(0, -Math.min(...places)), Math.max(0, 1 - Math.max(...places)));
  });
  return points.map(([x, y]) => [x + dx, y + dy]);
}

// `onEdit(shape)` is called when a shape has been changed, `onDrawn(points)` when a new one is complete, and
// `onChange()` when the selection or the draft is different.
export class Overlay {
  shapes = [];
  selected = null; // the id of the shape that has handles
  corner = null; // the place of its corner that was last pressed
  draft = null; // the shape that is being drawn
  #drag = null;
  #pointer = null;
  #screen = null;
  #box = { x: 0, y: 0, width: 1, height: 1 };
  #rendered = "";

  constructor({ onEdit, onDrawn, onChange }) {
    Object.assign(this, { onEdit, onDrawn, onChange });
    svg.addEventListener("pointerdown", (event) => event.isPrimary && !event.button && this.#press(event));
    svg.addEventListener("pointermove", (event) => event.isPrimary && this.#move(event));
    svg.addEventListener("pointerup", (event) => event.isPrimary && this.#release(event));
    svg.onpointercancel = () => this.#undoDrag();
    svg.onkeydown = (event) => this.#key(event);
    new ResizeObserver(() => this.render()).observe(svg);
  }

  get isDragging() {
    return this.#drag !== null;
  }

  get shape() {
    return this.shapes.find((shape) => shape.id === this.selected);
  }

  get canRemoveCorner() {
    return this.corner !== null && this.shape?.points.length > Math.max(3, this.corner);
  }

  // Lays the overlay over the image inside `screen`, or takes it away if that is null.
  attach(screen) {
    this.#screen = screen;
    if (screen === null) svg.remove();
    else if (svg.parentNode !== screen) screen.append(svg);
  }

  select(id) {
    Object.assign(this, { selected: id, corner: null, draft: null });
    this.#drag = this.#pointer = null;
    this.onChange();
  }

  startDrawing(isLine) {
    this.select(null);
    this.draft = { isLine, points: [] };
    svg.focus({ preventScroll: true });
    this.onChange();
  }

  finishDrawing() {
    const { isLine, points } = this.draft;
    if (points.length < (isLine ? 2 : 3)) return;
    this.select(null);
    this.onDrawn(points);
  }

  removeCorner() {
    if (!this.canRemoveCorner) return;
    this.shape.points = this.shape.points.toSpliced(this.corner, 1);
    this.corner = null;
    this.onEdit(this.shape);
  }

  // Undoes the innermost thing that is under way, and returns whether there was one.
  escape() {
    if (this.#drag && !this.draft) this.#undoDrag();
    else if (this.draft || this.selected !== null) this.select(null);
    else return false;
    return true;
  }

  #undoDrag() {
    if (this.#drag?.before) this.shape.points = this.#drag.before;
    this.#drag = null;
    this.render();
  }

  #toPixels([x, y]) {
    const box = this.#box;
    return [box.x + x * box.width, box.y + y * box.height];
  }

  #placeOf({ clientX, clientY }) {
    const [box, { left, top }] = [this.#box, svg.getBoundingClientRect()];
    return [clamp((clientX - left - box.x) / box.width), clamp((clientY - top - box.y) / box.height)];
  }

  #distance([ax, ay], [bx, by]) {
    return Math.hypot((ax - bx) * this.#box.width, (ay - by) * this.#box.height);
  }

  #press(event) {
    const from = this.#placeOf(event);
    const { shape, corner, side } = event.target.dataset;
    svg.setPointerCapture(event.pointerId);
    if (this.draft) {
      this.#drag = { from };
      if (this.draft.isLine && !this.draft.points.length) this.draft.points.push(from);
      return this.render();
    }
    // The first press only selects, so that a stray touch moves nothing.
    const id = shape === undefined ? this.selected : this.shapes[shape].id;
    if (id !== this.selected || (shape ?? corner ?? side) === undefined) return this.select(shape === undefined ? null : id);
    const before = this.shape.points;
    this.corner = corner === undefined ? null : Number(corner);
    if (side !== undefined) {
      this.corner = Number(side) + 1;
      this.shape.points = before.toSpliced(this.corner, 0, middle(before[side], before[this.corner % before.length]));
    }
    this.#drag = { from, before, start: this.shape.points };
    this.onChange();
  }

  #move(event) {
    const [place, drag] = [(this.#pointer = this.#placeOf(event)), this.#drag];
    if (drag?.start && (drag.hasMoved ||= this.#distance(place, drag.from) > DRAG)) {
      const by = place.map((each, axis) => each - drag.from[axis]);
      const { start } = drag;
      this.shape.points = this.corner === null ? moved(start, by) : start.with(this.corner, moved([start[this.corner]], by)[0]);
    }
    if (drag || this.draft) this.render();
  }

  #release(event) {
    const [place, drag] = [this.#placeOf(event), this.#drag];
    this.#drag = this.#pointer = null;
    if (!drag) return;
    if (!this.draft) return void (this.shape.points !== drag.before && this.onEdit(this.shape));
    const { isLine, points } = this.draft;
    const repeats = [points[0], points.at(-1)].some((point) => point && this.#distance(point, place) < REACH);
    if (!repeats) points.push(place);
    if (isLine || repeats) this.finishDrawing();
    this.onChange();
  }

  #key(event) {
    const arrow = ARROW_KEYS[event.key];
    const { shape } = this;
    if (this.#drag) return;
    if (event.key === "Enter" && this.draft) this.finishDrawing();
    else if (event.key === "Delete" || event.key === "Backspace") this.removeCorner();
    else if (arrow && shape) {
      const by = arrow.map((each) => each * 0.005);
      const { points } = shape;
      shape.points = this.corner === null ? moved(points, by) : points.with(this.corner, moved([points[this.corner]], by)[0]);
      this.onEdit(shape);
    } else return;
    event.preventDefault();
  }

  render() {
    const image = this.#screen && $("img", this.#screen);
    if (!image?.naturalWidth) return;
    const { clientWidth, clientHeight } = this.#screen;
    const scale = Math.min(clientWidth / image.naturalWidth, clientHeight / image.naturalHeight);
    const [width, height] = [image.naturalWidth * scale, image.naturalHeight * scale];
    this.#box = { x: (clientWidth - width) / 2, y: (clientHeight - height) / 2, width, height };
    const content = JSON.stringify([this.#box, this.shapes, this.selected, this.corner, this.draft, this.draft && this.#pointer]);
    if (content === this.#rendered) return;
    this.#rendered = content;
    svg.replaceChildren();
    svg.dataset.mode = this.draft ? "drawing" : this.shape ? "editing" : "";
    // Lines come last, so that one inside a zone can be pressed.
    for (const isLine of [false, true]) {
      this.shapes.forEach((shape, place) => shape.isLine === isLine && this.#renderShape(shape, place));
    }
    if (this.draft) this.#renderDraft();
    else if (this.shape) this.#renderHandles(this.shape);
  }

  #renderShape({ id, isLine, points }, place) {
    const pixels = points.map((point) => this.#toPixels(point));
    const look = `${isLine ? "line" : "zone"} ${id === this.selected ? "selected" : ""}`;
    add("polygon", { points: pixels.join(" "), class: `outline ${look}` });
    add("polygon", { points: pixels.join(" "), class: "target", "data-shape": place });
    if (!isLine) return;
    // The arrowhead points the way that counts as "in".
    const [[ax, ay], [bx, by]] = pixels;
    const turn = (Math.atan2(by - ay, bx - ax) * 180) / Math.PI;
    add("path", { d: "M-8 0L0 12L8 0z", class: "arrow", transform: `translate(${middle(...pixels)}) rotate(${turn})` });
  }

  #renderHandle(point, look, data) {
    const [cx, cy] = this.#toPixels(point);
    add("circle", { cx, cy, class: `handle ${look}` });
    add("circle", { cx, cy, r: REACH, class: "target", ...data });
  }

  #renderHandles({ isLine, points }) {
    points.forEach((point, place) => {
      const next = points[(place + 1) % points.length];
      if (!isLine && this.#distance(point, next) > 3 * REACH) {
        this.#renderHandle(middle(point, next), "side", { "data-side": place });
      }
    });
    points.forEach((point, place) => this.#renderHandle(point, place === this.corner ? "chosen" : "", { "data-corner": place }));
  }

  #renderDraft() {
    const { isLine, points } = this.draft;
    const pixels = [...points, ...(this.#pointer ? [this.#pointer] : [])].map((point) => this.#toPixels(point));
    add("polyline", { points: pixels.join(" "), class: `outline selected ${isLine ? "line" : "zone"}` });
    for (const point of points) this.#renderHandle(point, "", {});
  }
}
