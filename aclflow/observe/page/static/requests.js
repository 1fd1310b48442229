// Requests to the run. Every failure becomes a RequestError whose message can be shown as it is.

export class RequestError extends Error {}

export async function ask(path, { query = {}, body } = {}) {
  const sent = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  let response, answer;
  try {
    response = await fetch(`${path}?${search}`, { ...sent, signal: AbortSignal.timeout(15000) });
    answer = await response.json();
  } catch {
    throw new RequestError("the run cannot be reached");
  }
  if (response.status === 401) location.reload(); // The token has changed, and the sign-in page asks for the new one.
  if (!response.ok) throw new RequestError(answer.error ?? "the run cannot be reached");
  return answer;
}

const waiting = new Map();
let isSending = false;
let revision = 0;

// Sends a change after all earlier ones, and resolves to the reason why it failed, or to "".
// A change that is still waiting is replaced by a later one with the same key, as happens while a slider is dragged.
export function change(key, path, request) {
  revision += 1;
  return new Promise((resolve) => {
    waiting.get(key)?.resolve("");
    waiting.delete(key);
    waiting.set(key, { path, request, resolve });
    if (!isSending) sendAll();
  });
}

async function sendAll() {
  isSending = true;
  for (const [key, { path, request, resolve }] of waiting) {
    waiting.delete(key);
    resolve(await ask(path, request).then(() => "", (error) => error.message));
  }
  isSending = false;
  revision += 1;
}

// Returns a function that says whether an answer asked for now is still free of later changes.
export function freshness() {
  const asOf = revision;
  return () => asOf === revision && !isSending;
}
