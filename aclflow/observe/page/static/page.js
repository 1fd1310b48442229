// Polls the run's state, and hands each part of it to the module that shows it.

import { addressOf, openCamera } from "./address.js";
import { forgetCameras, showCameras } from "./cameras.js";
import { $, clock, repeat, showState, write } from "./common.js";
import { showControls } from "./controls.js";
import { doubtEvents, showEvents } from "./events.js";
import { clearFigures, showFigures } from "./figures.js";
import { ask, freshness } from "./requests.js";
import { showSaving } from "./saving.js";
import { escapeShapes, forgetShapes, showShapes } from "./shapes.js";

const POLL_MS = 500;
const PATIENCE_MS = 2000; // With the time between polls, a run that has stopped answering shows within 3 s.
let answeredAt = null;
let asked = 0;
let shown = 0;

function showCondition(condition) {
  showState($("#link"), condition);
  document.body.dataset.state = condition.state;
  $("#trouble").dataset.level = condition.level;
  write($("#trouble"), condition.level === "good" ? "" : condition.words);
  document.title = ["bad", "warning"].includes(condition.level) ? `aclflow: ${condition.state}` : "aclflow";
}

function showSilence() {
  const since = answeredAt === null ? "" : ` since ${clock(answeredAt)}`;
  const words = `The run has not answered${since}. It has ended, or cannot be reached. This page keeps trying.`;
  showCondition({ state: "no answer", level: "bad", words });
  showCameras({ isKnown: false });
  clearFigures();
  doubtEvents();
}

function forgetSettings() {
  showControls([], null);
  forgetShapes();
}

// The last run's id is kept for this tab, so that a restart is announced after a reload too.
function noticeRestart(state) {
  const last = sessionStorage.getItem("run");
  if (last === state.run) return;
  sessionStorage.setItem("run", state.run);
  if (last === null) return;
  forgetSettings();
  forgetCameras();
  const settings = state.file ? `Its settings are those saved in ${state.file.name}.` : "Earlier changes to its settings are gone.";
  write($("#restart span"), `This is a new run, which started at ${clock(state.now - state.elapsed)}. Its counts began at zero. ${settings}`);
  $("#restart").hidden = false;
}

async function refresh() {
  const [source, isFresh, serial] = [openCamera(), freshness(), (asked += 1)];
  const timer = setTimeout(() => serial > shown && showSilence(), PATIENCE_MS);
  const state = await ask("state", { query: { source } }).finally(() => clearTimeout(timer));
  if (source !== openCamera() || serial < shown) return;
  [shown, answeredAt] = [serial, Date.now() / 1e3];
  noticeRestart(state);
  showCondition(state.condition);
  showFigures(state);
  showCameras({ sources: state.sources, unlisted: state.unlisted, camera: state.camera, isKnown: true });
  showEvents(state.events);
  if (!isFresh()) return; // It would undo a change that is on its way.
  const open = state.sources.find((each) => each.name === state.camera);
  showControls(state.params, state.camera, open?.short_name, Boolean(open) && state.sources.length === 1);
  showShapes(state.params, state.camera, state.counts);
  showSaving(state.file);
  $("#settings").hidden = !state.params.length && state.camera === null;
  $("#lasting").hidden = !state.params.length;
}

addEventListener("hashchange", () => {
  forgetSettings();
  showCameras({ camera: openCamera() });
  refresh().catch(showSilence);
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || $("#player").open || escapeShapes()) return;
  if (openCamera() !== null) location.hash = addressOf(null);
});

$("#restart button").onclick = () => ($("#restart").hidden = true);
repeat(POLL_MS, refresh, showSilence);
