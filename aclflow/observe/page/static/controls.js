// A control for each named param. It acts on the chosen camera, or else on all.

import { chosen } from "./cameras.js";
import { $, ask, list, write } from "./common.js";

const unsent = new Map(); // while a slider is dragged, only its latest value waits
let sending = false;

// It rises with each change, so that an answer from before one does not undo it.
export let edits = 0;

async function send(element, name, value) {
  edits += 1;
  unsent.set(element, { source: chosen, body: { [name]: value } });
  if (sending) return;
  sending = true;
  for (const [control, request] of unsent) {
    unsent.delete(control);
    const problem = await ask("params", request).then(() => "", (error) => error.message);
    write($(".problem", control), problem);
  }
  sending = false;
  edits += 1;
}

// Where a param has no limit, its slider ends at a round number well past its value.
function fit(slider, { value, low, high }) {
  const past = 3 * Math.abs(value) || 1;
  const power = 10 ** Math.floor(Math.log10(past));
  const reach = Number((Math.ceil(past / power) * power).toPrecision(1));
  const min = low ?? (value < 0 ? -reach : 0);
  const max = high === null || (high > 100 * reach && value) ? reach : high;
  const fine = 10 ** Math.floor(Math.log10((max - min) / 100));
  const step = Number.isInteger(value) && max - min > 10 ? 1 : Number(fine.toPrecision(1));
  Object.assign(slider, { min, max, step });
}

const showList = list($("#controls"), $("#control"), {
  create(element, param) {
    const [exact, slider] = element.querySelectorAll("input");
    exact.type = { number: "number", boolean: "checkbox" }[typeof param.value] ?? "text";
    exact.name = param.name;
    exact.step = "any";
    exact.disabled = param.value === null;
    slider.hidden = exact.type !== "number";
    slider.ariaLabel = param.name;
    if (!slider.hidden) fit(slider, param);
    slider.oninput = () => send(element, param.name, Number((exact.value = slider.value)));
    exact.oninput = () => (exact.dataset.typing = "yes");
    exact.onblur = () => delete exact.dataset.typing;
    exact.onchange = () => {
      delete exact.dataset.typing;
      if (exact.type !== "text") return send(element, param.name, exact.type === "number" ? exact.valueAsNumber : exact.checked);
      try {
        send(element, param.name, JSON.parse(exact.value));
      } catch {
        write($(".problem", element), "use numbers in brackets, as in [1, 2, 3]");
      }
    };
  },
  update(element, param) {
    const [exact, slider] = element.querySelectorAll("input");
    if (exact.dataset.typing || slider.matches(":active")) return;
    if (exact.type === "checkbox") return void (exact.checked = param.value);
    const text = exact.disabled ? "too large to edit" : JSON.stringify(param.value).replaceAll(",", ", ");
    if (exact.value !== text) exact.value = text;
    if (slider.hidden) return;
    if (param.value > slider.max || param.value < slider.min) fit(slider, param);
    slider.value = param.value;
  },
});

export function showControls(params, asOf) {
  $("#params").hidden = !params.length;
  write($("#scope"), chosen === null ? "all cameras" : `only ${chosen}`);
  if (asOf === edits && !sending) showList(params);
}

document.addEventListener("choice", () => (edits += 1));
