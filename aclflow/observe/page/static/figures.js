// The run's figures: its rates, latency, stages, memory and disks.

import { $, bytes, duration, list, number, rate, write } from "./common.js";

const CHART = { seconds: 60, width: 120, height: 40 };
const LITTLE_SPACE = 0.05; // of a disk
const NONE = "–";
let latencies = [];

const gauges = (container, read) =>
  list(container, $("#gauge"), {
    update(element, item) {
      const { share, amount, detail, isTroubled } = read(item);
      write($(".name", element), item.name.replaceAll("+", "+\u200b")); // A long name may wrap between its nodes.
      $("i", element).style.width = `${100 * share}%`;
      write($(".amount", element), amount);
      write($(".detail", element), detail);
      element.classList.toggle("troubled", Boolean(isTroubled));
    },
  });

function detailOf(stage) {
  if (stage.compiling) return `${stage.device} · compiling`;
  if (stage.stalled) return `blocked for ${duration(stage.stalled)} · ${number(stage.queued)} frames queued`;
  if (stage.running >= 1) return `${stage.device} · one call has run for ${duration(stage.running)}`;
  return `${stage.device} · ${duration(stage.busy)} busy · ${duration(stage.waiting)} waiting`;
}

const showStages = gauges($("#stages"), (stage) => ({
  share: stage.share,
  amount: `${number(100 * stage.share)}%`,
  detail: detailOf(stage),
  isTroubled: stage.stalled || stage.running >= 1,
}));

const showDevices = gauges($("#devices"), (device) => ({
  share: device.bytes_held / (device.peak_bytes || 1),
  amount: bytes(device.bytes_held),
  detail: `peak ${bytes(device.peak_bytes)} · ${number(device.launches)} launches`,
}));

const showDisks = gauges($("#disks"), (disk) => ({
  share: 1 - disk.free / (disk.total || 1),
  amount: `${bytes(disk.free)} free`,
  detail: `of ${bytes(disk.total)}`,
  isTroubled: disk.free < LITTLE_SPACE * disk.total,
}));

function showLatency(latency, elapsed) {
  for (const name of ["p50", "p90", "p99", "max"]) write($(`#${name}`), latency.frames ? duration(latency[name]) : NONE);
  write($("#median"), $("#p50").textContent);
  if (latency.frames) latencies.push({ ...latency, elapsed });
  latencies = latencies.filter((each) => each.elapsed <= elapsed && elapsed - each.elapsed <= CHART.seconds);
  const top = 1.1 * Math.max(0, ...latencies.map((each) => each.p90)) || 1;
  const xs = latencies.map((each) => CHART.width * (1 - (elapsed - each.elapsed) / CHART.seconds));
  const below = CHART.height + 2;
  for (const name of ["p50", "p90"]) {
    const line = latencies.map((each, index) => `L${xs[index]} ${CHART.height * (1 - each[name] / top)}`).join("");
    $(`#history-${name}`).setAttribute("d", line && `M${xs[0]} ${below}${line}V${below}z`);
  }
}

export function showFigures(state) {
  write($("#rate"), rate(state.rate));
  write($("#frames"), number(state.frames));
  write($("#dropped"), number(state.dropped));
  write($("#elapsed"), duration(state.elapsed));
  write($("#bottleneck"), state.bottleneck.words);
  $("#drawing").src = `data:image/svg+xml,${encodeURIComponent(state.drawing)}`;
  $("#storage").hidden = !state.disks.length;
  showLatency(state.latency, state.elapsed);
  showStages(state.stages);
  showDevices(state.devices);
  showDisks(state.disks.map((disk) => (disk.name === "." ? { ...disk, name: "the working folder" } : disk)));
}

// Takes away every figure, since none is known while the run does not answer.
export function clearFigures() {
  for (const each of document.querySelectorAll("dd")) write(each, NONE);
  write($("#bottleneck"), "");
  $("#drawing").removeAttribute("src");
  for (const show of [showStages, showDevices, showDisks]) show([]);
}

// A drawing that would have to shrink too far to fit scrolls instead.
$("#drawing").onload = ({ target }) => (target.style.minWidth = `${0.7 * target.naturalWidth}px`);
