// The grid. One request carries the pictures of all the cameras in view, so any number need one connection.

import { $, ask, list, number, rate, repeat, write } from "./common.js";

const MOST_AT_ONCE = 64;
const WIDTHS = [320, 480, 640, 960, 1280, 1920]; // few, so that viewers share what is encoded
const grid = $("#cameras");
const filter = $("#filter");
const tiles = new Map();
const inView = new Set();
let sources = [];
let width = 0;

// The camera that has been clicked, which is then shown alone.
export let chosen = null;

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) isIntersecting ? inView.add(target) : inView.delete(target);
});

function choose(name) {
  chosen = name;
  showCameras(sources);
  document.dispatchEvent(new Event("choice"));
}

const showTiles = list(grid, $("#camera"), {
  create(element, { name }) {
    tiles.set(name, { element, serial: null });
    watcher.observe(element);
    $(".screen", element).ariaLabel = `Show ${name} alone, or all again`;
    $(".screen", element).onclick = () => choose(chosen === null && sources.length > 1 ? name : null);
  },
  update(element, source) {
    const wanted = `${source.name} ${source.state}`.toLowerCase().includes(filter.value.toLowerCase());
    element.hidden = chosen === null ? !wanted : source.name !== chosen;
    element.dataset.state = $(".state", element).dataset.state = source.state;
    const counts = [`${rate(source.rate)} frames/s`, `${number(source.dropped)} dropped`];
    if (source.expected !== null) counts.push(`${number(source.frames)} of ${number(source.expected)}`);
    if (source.damaged) counts.push(`${number(source.damaged)} damaged`);
    if (source.reconnects) counts.push(`${number(source.reconnects)} reconnect${source.reconnects > 1 ? "s" : ""}`);
    write($(".state", element), source.state);
    write($(".counts", element), counts.join(" · "));
    write($(".problem", element), source.error ?? "");
    write($(".note", element), source.frames ? "no picture yet" : "no frame yet");
  },
  remove(element, name) {
    watcher.unobserve(element);
    inView.delete(element);
    tiles.delete(name);
  },
});

export function showCameras(latest) {
  sources = latest;
  if (!sources.some((source) => source.name === chosen)) chosen = null;
  showTiles(sources);
  const count = [...tiles.values()].filter((tile) => !tile.element.hidden).length;
  grid.dataset.columns = count <= 1 ? 1 : count <= 2 || count === 4 ? 2 : count <= 9 ? 3 : "many";
  filter.hidden = sources.length <= 9 && !filter.value;
  const states = new Map();
  for (const { state } of sources) states.set(state, (states.get(state) ?? 0) + 1);
  const tally = [...states].map(([state, count]) => `${number(count)} ${state}`).join(", ");
  write($("#tally"), chosen === null ? tally || "none yet" : "click the picture to see them all");
}

async function fetchPictures(batch) {
  const seen = Object.fromEntries(batch.map(([name, tile]) => [name, tile.serial]));
  const pictures = await ask("pictures", { body: { seen, width } });
  await Promise.allSettled(
    pictures.map(async ({ source, serial, jpeg }) => {
      const tile = tiles.get(source);
      const picture = Object.assign(new Image(), { alt: "", src: `data:image/jpeg;base64,${jpeg}` });
      await picture.decode();
      $("img", tile.element).replaceWith(picture);
      tile.serial = serial;
    }),
  );
}

repeat(50, async () => {
  const shown = [...tiles].filter(([, tile]) => inView.has(tile.element));
  if (!shown.length) return;
  const needed = shown[0][1].element.clientWidth * devicePixelRatio;
  const fitting = WIDTHS.find((each) => each >= needed) ?? WIDTHS.at(-1);
  if (fitting > width) for (const tile of tiles.values()) tile.serial = null;
  width = fitting;
  while (shown.length) await fetchPictures(shown.splice(0, MOST_AT_ONCE));
});

filter.oninput = () => showCameras(sources);
document.addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
