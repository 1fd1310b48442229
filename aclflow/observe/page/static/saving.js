// The bar that lists unsaved changes, and writes them into the site file or discards them.

import { $, counted, some, write } from "./common.js";
import { change } from "./requests.js";

const problem = $("#saving .problem");
let listed = "";

// `file` is null if the run was not made from one.
export function showSaving(file) {
  const changes = file?.unsaved.map(({ name, source }) => `${name} for ${source ?? "all cameras"}`) ?? [];
  $("#saving").hidden = !changes.length;
  write($("#lasting"), file ? (changes.length ? "" : `These settings are saved in ${file.name}.`) : "Changes last until the run ends.");
  if (listed !== (listed = JSON.stringify(changes))) write(problem, "");
  if (!changes.length) return;
  write($("#unsaved-count"), counted(changes.length, "unsaved change"));
  write($("#unsaved-list"), some(changes));
  write($("#save"), `Save to ${file.name}`);
}

const send = (path, failure) => change(path, path, { body: {} }).then((reason) => write(problem, reason && `${failure} ${reason}`));

$("#save").onclick = () => send("save", "Not saved:");
$("#discard").onclick = () => confirm("Go back to the saved settings of every camera?") && send("discard", "Not discarded:");
