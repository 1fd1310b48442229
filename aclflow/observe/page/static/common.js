// What comes from the run is only ever set as text or shown as an image, never parsed as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const number = (value, places = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
export const rate = (value) => number(value, value < 100 ? 1 : 0);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function some(names, most = 4) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${number(rest)} more` : "");
}

export function duration(seconds) {
  if (seconds < 1) return `${rate(seconds * 1e3)} ms`;
  if (seconds < 60) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${number(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

// Formats seconds since 1970 in the viewer's time zone, with the date unless it is today's.
export function clock(seconds) {
  const date = new Date(seconds * 1e3);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { timeStyle: "medium", dateStyle: isToday ? undefined : "medium" });
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power, power && 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function showState(element, { state, level }) {
  Object.assign(element.dataset, { state, level });
  write(element, state);
}

// Calls `step` again and again. One call runs at a time, and none in a hidden tab, so a slow browser is sent less.
export async function repeat(ms, step, failed = () => {}) {
  for (;;) {
    const pause = sleep(ms);
    try {
      if (!document.hidden) await step();
    } catch (error) {
      failed(error);
      await sleep(1000);
    }
    await pause;
  }
}

// Returns a function that shows items in order. Each keeps its element, so that focus and pictures outlast an update.
export function list(container, template, { key = (item) => item.name, create, update, remove }) {
  const elements = new Map();
  return (items) => {
    const keys = new Set(items.map(key));
    for (const [name, element] of elements) {
      if (keys.has(name)) continue;
      elements.delete(name);
      remove?.(element, name);
      element.remove();
    }
    items.forEach((item, place) => {
      let element = elements.get(key(item));
      if (!element) {
        elements.set(key(item), (element = template.content.firstElementChild.cloneNode(true)));
        create?.(element, item);
      }
      if (container.children[place] !== element) container.insertBefore(element, container.children[place] ?? null);
      update(element, item);
    });
  };
}
