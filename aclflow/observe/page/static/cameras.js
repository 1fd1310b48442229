// The grid of cameras, or the one camera that is open.

import { addressOf } from "./address.js";
import { $, clock, counted, duration, list, number, rate, showState, some, write } from "./common.js";
import { screenOf, unwatch, watch } from "./pictures.js";

const LEVELS = ["bad", "warning", "good", "idle"];
const ALL_IN_VIEW = 4; // So few cameras fit on any screen, and are easier to find if they keep their places.
const UNKNOWN = { state: "unknown", level: "idle", words: "" };
const DOWN = ["connecting", "reconnecting", "failed"];
const grid = $("#cameras");
const filter = $("#filter");
let latest = { sources: [], unlisted: {}, camera: null, isKnown: true };

function figuresOf(source) {
  const figures = [`${rate(source.rate)} frames/s`, `${number(source.dropped)} dropped`];
  if (source.expected !== null) figures.push(`${number(source.frames)} of ${number(source.expected)}`);
  if (source.damaged) figures.push(`${number(source.damaged)} damaged`);
  if (source.reconnects) figures.push(counted(source.reconnects, "reconnect"));
  return figures.join(" · ");
}

function problemOf(source) {
  const isDown = DOWN.includes(source.state) && source.error !== null;
  if (isDown) return `Down since ${clock(source.since)} (${duration(Math.max(1, source.in_state))}): ${source.error}`;
  if (source.condition.state === "ended") return `It ended at ${clock(source.since)}.`;
  if (source.condition.level !== "good") return source.condition.words;
  return source.recordings.find((each) => each.error)?.error ?? "";
}

function recordingOf(recordings, condition) {
  const states = recordings.map((each) => each.state);
  if (states.includes("paused")) return { state: "recording paused", level: "bad" };
  const hasError = recordings.some((each) => each.error);
  if (!states.includes("recording")) return { state: "not recording", level: hasError ? "warning" : "idle" };
  // A silent camera's file is still open, but nothing may be going into it.
  if (condition.state === "silent") return { state: "recording in doubt", level: "warning" };
  return { state: "recording", level: hasError ? "warning" : "good" };
}

function showRecording(element, recordings, condition) {
  element.hidden = !recordings.length;
  const lost = recordings.reduce((sum, each) => sum + each.lost, 0);
  const { state, level } = recordingOf(recordings, condition);
  showState(element, { state: lost ? `${state}, ${counted(lost, "frame")} lost` : state, level });
  element.title = recordings
    .map((each) => `${each.name}: ${each.state}, ${counted(each.files, "file")}${each.error ? `. ${each.error}` : ""}`)
    .join("\n");
}

function noteOf(source, condition, pictureTime) {
  if (pictureTime !== null) return condition.state === "running" ? "" : `last picture, ${clock(pictureTime)}`;
  if (condition.state === "compiling") return "compiling";
  return source.frames ? "no picture yet" : "no frame yet";
}

const showTiles = list(grid, $("#camera"), {
  create(element, { name }) {
    element.dataset.name = name;
    watch(name, $(".screen", element));
  },
  update(element, source) {
    const { camera, isKnown } = latest;
    const condition = isKnown ? source.condition : UNKNOWN;
    const wanted = `${source.name} ${condition.state}`.toLowerCase().includes(filter.value.toLowerCase());
    element.hidden = camera === null ? !wanted : source.name !== camera;
    Object.assign(element.dataset, { state: condition.state, level: condition.level });
    const link = Object.assign($(".open", element), { href: addressOf(source.name), hidden: camera !== null });
    link.ariaLabel = `Open ${source.short_name}`;
    write($(".name", element), source.short_name);
    $(".name", element).title = source.name;
    write($(".full-name", element), camera === null || source.name === source.short_name ? "" : source.name);
    showState($(".state", element), condition);
    showRecording($(".recording", element), isKnown ? source.recordings : [], condition);
    write($(".counts", element), isKnown ? figuresOf(source) : "");
    write($(".own", element), source.own_params.length ? `own ${some(source.own_params, 2)}` : "");
    write($(".problem", element), isKnown ? problemOf(source) : "");
    $(".problem", element).title = $(".problem", element).textContent;
    write($(".note", element), noteOf(source, condition, screenOf(source.name).time));
  },
  remove: (_, name) => unwatch(name),
});

function tallyOf(sources) {
  const states = new Map();
  for (const { condition } of sources) states.set(condition.state, (states.get(condition.state) ?? 0) + 1);
  const unlisted = Object.entries(latest.unlisted);
  for (const [state, count] of unlisted) states.set(state, (states.get(state) ?? 0) + count);
  const tally = [...states].map(([state, count]) => `${number(count)} ${state}`).join(", ") || "none yet";
  return unlisted.length ? `${tally} (${number(sources.length)} shown)` : tally;
}

// Updates whichever are given of `sources`, `unlisted` (the number of other sources in each state), `camera` (the open
// one, or null) and `isKnown` (whether the run answers).
export function showCameras(changes) {
  const { sources, camera, isKnown } = Object.assign(latest, changes);
  const rank = (source) => LEVELS.indexOf(source.condition.level);
  const troubledFirst = [...sources].sort((a, b) => rank(a) - rank(b));
  showTiles(sources.length > ALL_IN_VIEW ? troubledFirst : sources);
  const count = grid.querySelectorAll(".camera:not([hidden])").length;
  const isOpen = camera !== null;
  grid.dataset.columns = isOpen ? 1 : count <= 2 || count === 4 ? 2 : count <= 9 ? 3 : "many";
  filter.hidden = isOpen || (sources.length <= 9 && !filter.value);
  $("#back").hidden = !isOpen || (sources.length === 1 && count === 1);
  write($("#tally"), isKnown ? tallyOf(troubledFirst) : "unknown");
  write($("#missing"), isOpen && !count ? `This run has no camera named ${camera}.` : "");
}

export const forgetCameras = () => showTiles([]);

filter.oninput = () => showCameras({});
