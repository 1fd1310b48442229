import { chosen, showCameras } from "./cameras.js";
import { $, ask, bytes, duration, list, number, rate, repeat, write } from "./common.js";
import { edits, showControls } from "./controls.js";

const HISTORY = 120;
const latencies = [];

const gauges = (container, read) =>
  list(container, $("#gauge"), {
    update(element, item) {
      const [share, amount, detail] = read(item);
      $("i", element).style.width = `${100 * share}%`;
      write($(".amount", element), amount);
      write($(".detail", element), detail);
    },
  });

const showStages = gauges($("#stages"), (stage) => [
  stage.share,
  `${number(100 * stage.share)}%`,
  stage.stalled
    ? `stalled for ${duration(stage.stalled)} · ${number(stage.queued)} frames queued`
    : `${stage.device} · ${duration(stage.busy)} busy · ${duration(stage.waiting)} waiting`,
]);

const showDevices = gauges($("#devices"), (device) => [
  device.bytes_held / (device.peak_bytes || 1),
  bytes(device.bytes_held),
  `peak ${bytes(device.peak_bytes)} · ${number(device.launches)} launches`,
]);

function showLatency(latency) {
  for (const [name, seconds] of Object.entries(latency)) write($(`#${name}`), duration(seconds));
  if (latencies.push(latency) > HISTORY) latencies.shift();
  const top = 1.1 * Math.max(...latencies.map((each) => each.p90)) || 1;
  const step = HISTORY / Math.max(1, latencies.length - 1);
  for (const name of ["p50", "p90"]) {
    const line = latencies.map((each, index) => `L${index * step} ${40 * (1 - each[name] / top)}`).join("");
    $(`#history-${name}`).setAttribute("d", `M-2 42V${40 * (1 - latencies[0][name] / top)}${line}H122V42z`);
  }
}

function showLink(state, words) {
  $("#link").dataset.state = document.body.dataset.state = state;
  write($("#link"), words);
}

async function refresh() {
  const asOf = edits;
  const state = await ask("state", { source: chosen });
  if (state.stages.some((stage) => stage.stalled)) showLink("stalled", "a sink is stalled");
  else showLink("running", "live");
  write($("#rate"), rate(state.rate));
  write($("#median"), duration(state.latency.p50));
  write($("#frames"), number(state.frames));
  write($("#dropped"), number(state.dropped));
  write($("#elapsed"), duration(state.elapsed));
  write($("#bottleneck"), state.bottleneck.words);
  $("#drawing").src = `data:image/svg+xml,${encodeURIComponent(state.drawing)}`;
  showCameras(state.sources);
  showControls(state.params, asOf);
  showLatency(state.latency);
  showStages(state.stages);
  showDevices(state.devices);
}

// A drawing that would have to shrink too far to fit scrolls instead.
$("#drawing").onload = ({ target }) => (target.style.minWidth = `${0.7 * target.naturalWidth}px`);

// A token has become a cookie by now, and should not stay in the address bar.
history.replaceState(null, "", location.pathname);
repeat(500, refresh, (error) =>
  showLink("failed", error.name === "Error" ? error.message : "the run has ended, or cannot be reached"),
);
