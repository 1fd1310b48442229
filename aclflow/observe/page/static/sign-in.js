// Sends the typed token, for which the server sets a cookie, and then loads the page that was asked for.

const [form, field, problem] = ["form", "input", ".problem"].map((selector) => document.querySelector(selector));
const WRONG = "That token is not the right one.";

if (new URLSearchParams(location.search).has("token")) problem.textContent = WRONG;
history.replaceState(null, "", location.pathname + location.hash);

form.onsubmit = async (event) => {
  event.preventDefault();
  try {
    const headers = { authorization: `Bearer ${encodeURIComponent(field.value)}` };
    const response = await fetch("sign-in", { method: "POST", headers });
    if (response.ok) location.reload();
    else problem.textContent = response.status === 401 ? WRONG : (await response.json()).error;
  } catch {
    problem.textContent = "The run cannot be reached.";
  }
};
