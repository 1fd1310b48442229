// What comes from the run is only ever set as text or shown as an image, never parsed as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const number = (value, places = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
export const rate = (value) => number(value, value < 100 ? 1 : 0);

export function duration(seconds) {
  if (seconds < 1) return `${rate(seconds * 1e3)} ms`;
  if (seconds < 60) return `${number(seconds, 1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${number(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

export function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power, power && 1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export async function ask(path, { source = null, body } = {}) {
  const sent = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const query = source === null ? "" : `?${new URLSearchParams({ source })}`;
  const response = await fetch(path + query, { ...sent, signal: AbortSignal.timeout(30000) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// One request at a time and none from a hidden tab, so that a slow browser is sent less.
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

// Keeps one element for each named item, so that focus and pictures outlast an update.
export function list(container, template, { create = () => {}, update, remove = () => {} }) {
  const elements = new Map();
  return (items) => {
    const names = new Set(items.map((item) => item.name));
    for (const [name, element] of elements) {
      if (names.has(name)) continue;
      remove(element, name);
      element.remove();
      elements.delete(name);
    }
    for (const item of items) {
      if (!elements.has(item.name)) {
        const element = container.appendChild(template.content.firstElementChild.cloneNode(true));
        $(".name", element).textContent = $(".name", element).title = item.name;
        elements.set(item.name, element);
        create(element, item);
      }
      update(elements.get(item.name), item);
    }
  };
}
