// Fetches the cameras' pictures. One request carries those of all the cameras in view, so they need one connection.

import { $, repeat } from "./common.js";
import { ask } from "./requests.js";

const MOST_AT_ONCE = 64;
const WIDTHS = [320, 480, 640, 960, 1280, 1920]; // There are few, so that viewers share what is encoded.
const screens = new Map();
const inView = new Set();
let width = 0;

const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) isIntersecting ? inView.add(target) : inView.delete(target);
});

// Keeps the image inside `element` up to date while it is in view.
export function watch(name, element) {
  screens.set(name, { element, serial: null, size: null, time: null });
  observer.observe(element);
}

export function unwatch(name) {
  const { element } = screens.get(name);
  observer.unobserve(element);
  inView.delete(element);
  screens.delete(name);
}

// Returns a camera's element, and the size and time of its picture, which are null until there is one.
export const screenOf = (name) => screens.get(name);

async function fetchPictures(batch) {
  const seen = Object.fromEntries(batch.map(([name, screen]) => [name, screen.serial]));
  const pictures = await ask("pictures", { body: { seen, width } });
  const asked = new Map(batch);
  await Promise.allSettled(
    pictures.map(async ({ source, serial, jpeg, size, time }) => {
      const screen = asked.get(source);
      const picture = Object.assign(new Image(), { alt: "", draggable: false, src: `data:image/jpeg;base64,${jpeg}` });
      await picture.decode();
      $("img", screen.element).replaceWith(picture);
      Object.assign(screen, { serial, size, time });
    }),
  );
}

repeat(50, async () => {
  const shown = [...screens].filter(([, screen]) => inView.has(screen.element));
  if (!shown.length) return;
  const needed = Math.max(...shown.map(([, screen]) => screen.element.clientWidth)) * devicePixelRatio;
  const fitting = WIDTHS.find((each) => each >= needed) ?? WIDTHS.at(-1);
  if (fitting > width) for (const screen of screens.values()) screen.serial = null;
  width = fitting;
  while (shown.length) await fetchPictures(shown.splice(0, MOST_AT_ONCE));
});
