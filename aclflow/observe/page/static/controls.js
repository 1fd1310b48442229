// A control for each named param that is not drawn on the picture.
// A control is made for one camera or for all, and keeps that scope for life, so a late event cannot go elsewhere.

import { $, list, some, write } from "./common.js";
import { change } from "./requests.js";

const INPUT_TYPES = { integer: "number", number: "number", switch: "checkbox", text: "text", array: "text" };

// Where a param has no limit, its slider ends at a round number well past its value.
function fit(slider, { value, low, high, kind, step }) {
  const past = 3 * Math.abs(value) || (kind === "integer" ? 10 : 1);
  const power = 10 ** Math.floor(Math.log10(past));
  const reach = Number((Math.ceil(past / power) * power).toPrecision(1));
  const isFar = (limit) => limit === null || Math.abs(limit) > Math.max(1000, 100 * reach);
  // An integer that only the user's function reads is often a step or a divisor, and 0 would then end the run.
  const least = value < 0 ? -reach : kind === "integer" && low === null ? 1 : 0;
  const min = isFar(low) ? Math.min(least, value) : low;
  const max = isFar(high) ? Math.max(reach, min + reach) : high;
  const fine = Number((10 ** Math.floor(Math.log10((max - min) / 100 || 1))).toPrecision(1));
  const chosen = step ?? (kind === "integer" ? 1 : fine);
  // A slider steps from its lower end, so an untidy limit would make every position untidy.
  const tidyMin = step === null ? Number((Math.ceil(min / chosen - 1e-9) * chosen).toPrecision(12)) : min;
  Object.assign(slider, { min: tidyMin < min ? tidyMin + chosen : tidyMin, max, step: chosen });
}

function textOf({ kind, value }) {
  if (value === null) return "too large to edit";
  return kind === "text" ? value : JSON.stringify(value).replaceAll(",", ", ");
}

// Returns what has been typed, or throws an error that says what to type instead.
function typedValue(input, kind) {
  if (kind === "switch") return input.checked;
  if (kind === "text") return input.value;
  if (kind === "array") {
    try {
      return JSON.parse(input.value);
    } catch {
      throw new Error("type numbers in brackets, as in [1, 2, 3]");
    }
  }
  if (!Number.isFinite(input.valueAsNumber)) throw new Error("type a number");
  return input.valueAsNumber;
}

function create(element, { name, kind, scope, ...param }) {
  const [input, slider] = element.querySelectorAll("input");
  const report = (problem, wanted = "") => {
    write($(".problem", element), problem && `Not applied: ${problem}`);
    element.dataset.wanted = wanted;
  };
  const send = async (value) => {
    const problem = await change(element, "params", { query: { source: scope, own: "keep" }, body: { [name]: value } });
    report(problem, JSON.stringify(value));
  };
  write($(".name", element), name);
  Object.assign(input, { name, type: INPUT_TYPES[kind], step: param.step ?? (kind === "integer" ? 1 : "any") });
  input.min = param.step === null ? "" : (param.low ?? "");
  input.disabled = param.value === null;
  slider.hidden = input.type !== "number";
  slider.ariaLabel = name;
  if (!slider.hidden) fit(slider, { kind, ...param });

  slider.oninput = () => send(Number((input.value = slider.value)));
  input.oninput = () => (input.dataset.typing = "yes");
  input.onblur = () => delete input.dataset.typing;
  input.onkeydown = (event) => {
    if (event.key !== "Escape" || !input.dataset.typing) return;
    event.stopPropagation();
    delete input.dataset.typing;
    input.value = input.dataset.shown;
  };
  input.onchange = () => {
    if (!input.dataset.typing) return; // Escape has undone it.
    delete input.dataset.typing;
    try {
      send(typedValue(input, kind));
    } catch (error) {
      report(error.message);
    }
  };
  $(".share", element).onclick = () => change({}, "share", { query: { source: scope }, body: { names: [name] } }).then(report);
}

function update(element, param) {
  const [input, slider] = element.querySelectorAll("input");
  const { scope, differing } = param;
  const differs = scope === null ? differing.length > 0 : param.is_own;
  $(".differs", element).hidden = !differs;
  const shared = textOf({ kind: param.kind, value: param.shared });
  write($(".differs span", element), scope === null ? `Not for ${some(differing)}.` : "This camera's own value.");
  write($(".share", element), scope === null ? "Use it for them too" : `Use the shared ${shared}`);
  $(".unsaved", element).hidden = !param.is_unsaved;
  // A run that was frozen, or whose answer was lost, has taken the value after all.
  if (element.dataset.wanted === JSON.stringify(param.value)) write($(".problem", element), "");
  input.dataset.shown = textOf(param);
  if (input.dataset.typing || slider.matches(":active")) return;
  if (param.kind === "switch") input.checked = param.value;
  else if (input.value !== input.dataset.shown) input.value = input.dataset.shown;
  if (slider.hidden) return;
  if (param.value > slider.max || param.value < slider.min) fit(slider, param);
  slider.value = param.value;
}

const showList = list($("#controls"), $("#control"), {
  key: ({ scope, name, kind }) => JSON.stringify([scope, name, kind]),
  create,
  update,
});

// Shows the params of `camera`, or the shared ones if it is null. A run's only camera sets the shared values.
export function showControls(params, camera, title, isOnlyCamera) {
  const scoped = params
    .filter((param) => param.kind in INPUT_TYPES)
    .map((param) => ({ ...param, scope: isOnlyCamera && !param.is_own ? null : camera }));
  $("#params").hidden = !scoped.length;
  write($("#scope"), isOnlyCamera ? "" : camera === null ? "all cameras" : `only ${title}`);
  showList(scoped);
}
