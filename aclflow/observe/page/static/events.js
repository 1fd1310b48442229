// The list of recent events, and the dialog that plays an event's clip.

import { $, clock, duration, list, write } from "./common.js";

const SNAPSHOT_TRIES = 6; // The file is written a moment after its event starts.
const [PARTIAL_CONTENT, STILL_WRITING] = [206, 409];
const dialog = $("#player");
const video = $("video", dialog);
const still = $("img", dialog);
const problem = $(".problem", dialog);
const events = new Map();
let listed = [];

const addressOf = (event, part) => `events/${encodeURIComponent(event.id)}/${part}`;
const lengthOf = ({ start, end }) => (end === null ? "going on" : end - start < 1 ? "" : duration(end - start));

function play(event) {
  write($("h2", dialog), `${event.source}, ${clock(event.start)}`);
  write($(".summary", dialog), event.summary);
  write(problem, "");
  video.hidden = $("#download").hidden = !event.has_clip;
  still.hidden = event.has_clip || !event.has_snapshot;
  still.removeAttribute("src");
  video.removeAttribute("poster");
  if (event.has_snapshot) still.src = video.poster = addressOf(event, "snapshot");
  if (event.has_clip) video.src = $("#download").href = addressOf(event, "clip");
  dialog.showModal();
}

// A <video> does not tell why it failed, so the server is asked for its reason.
async function explainFailure() {
  const address = video.getAttribute("src");
  if (address === null) return;
  let [reason, status] = ["the run cannot be reached", null];
  try {
    const response = await fetch(address, { headers: { range: "bytes=0-0" } });
    status = response.status;
    reason = response.ok ? "this browser cannot play the clip's format; download it instead" : (await response.json()).error;
  } catch {}
  if (video.getAttribute("src") !== address) return;
  write(problem, reason);
  video.hidden = true;
  still.hidden = !still.hasAttribute("src");
  $("#download").hidden = status !== PARTIAL_CONTENT;
  if (status === STILL_WRITING) setTimeout(() => video.getAttribute("src") === address && video.load(), 1000);
}

function showVideo() {
  // A browser that lacks the video's codec may play the sound alone, without an error.
  if (!video.videoWidth) return explainFailure();
  write(problem, "");
  [video.hidden, $("#download").hidden, still.hidden] = [false, false, true];
}

video.onerror = explainFailure;
video.onloadedmetadata = showVideo;
still.onerror = () => (still.hidden = true);
dialog.onclose = () => {
  video.removeAttribute("src");
  video.load();
};
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
$("#close").onclick = () => dialog.close();

function showSnapshot(image, event) {
  let tries = 0;
  const load = () => (image.src = `${addressOf(event, "snapshot")}?width=320&try=${(tries += 1)}`);
  image.onerror = () => tries < SNAPSHOT_TRIES && setTimeout(load, 250 * 2 ** tries);
  image.onload = () => image.classList.add("loaded");
  load();
}

const showList = list($("#event-list"), $("#event"), {
  key: (event) => event.id,
  create: (element, { id }) => (element.onclick = () => play(events.get(id))),
  update(element, event) {
    events.set(event.id, event);
    const image = $("img", element);
    if (event.has_snapshot && !image.hasAttribute("src")) showSnapshot(image, event);
    element.disabled = !event.has_clip && !event.has_snapshot;
    $(".thumbnail", element).hidden = element.disabled;
    $(".play", element).hidden = !event.has_clip;
    write($(".name", element), event.source);
    write($(".when", element), [clock(event.start), lengthOf(event)].filter(Boolean).join(" · "));
    write($(".summary", element), event.summary);
  },
  remove: (_, id) => events.delete(id),
});

// `latest` is null if the run makes no events.
export function showEvents(latest) {
  $("#events").hidden = latest === null;
  write($("#event-tally"), latest?.length ? "latest first" : "none yet in this run");
  showList((listed = latest ?? []));
}

// Stops saying that any event is going on, since that is not known while the run does not answer.
export function doubtEvents() {
  showList(listed.map((event) => ({ ...event, end: event.end ?? event.start })));
}
