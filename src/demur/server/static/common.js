// The HTTP client, authentication and DOM helpers that both pages use.

export const TIMEOUT_SECONDS = 45;
export const NO_FINDING = "No Finding";
const RETRY_SECONDS = 1;

/** The response of `GET /guard`, or null until a request has been authorized. */
export let guard = null;

export class AuthenticationError extends Error {}

export const getElement = (id) => document.getElementById(id);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const appendElement = (parent, tag, properties) => parent.appendChild(createElement(tag, properties));
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${+(100 * fraction).toPrecision(2)}%`;
/** Return a label for display. That of a multi-label guard is its findings joined by `|`, and may be empty. */
export const formatLabel = (label) => (label === "" ? NO_FINDING : label);

export function setStatus(message) {
  getElement("status").textContent = message;
}

/** Send a request with the bearer token, retrying on status 429. Return `{ ok, headers, body }` with parsed JSON. */
export async function fetchJson(path, options = {}, timeoutSeconds = TIMEOUT_SECONDS) {
  const token = getElement("token").value.trim();
  if (/[^ -~]/.test(token)) {
    throw new AuthenticationError("That token has a character that no token has, such as a curly quote.");
  }
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), ...options.headers };
  const response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(1000 * timeoutSeconds) });
  if (response.status === 401) throw new AuthenticationError(token ? "That token is wrong." : "Enter the token.");
  if (response.status === 429) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * RETRY_SECONDS));
    return fetchJson(path, options, timeoutSeconds);
  }
  return { ok: response.ok, headers: response.headers, body: await response.json() };
}

/** Fetch the guard's settings, and render its summary and the heat map legend. */
export async function loadGuard() {
  const { ok, body } = await fetchJson("guard");
  if (!ok) throw new Error(body.detail);
  guard = body;
  getElement("sign-in").hidden = true;
  getElement("guard-summary").textContent =
    `This guard knows: ${guard.classes.join(", ")}. It asks for a person when an image is ` +
    `unlike those, and for about ${formatPercent(guard.false_alarm)} of the images that are like them.` +
    (guard.max_error < 1 ? " It also asks when it is unsure of the class." : "");
  getElement("legend-gradient").style.background = guard.heat_key.background;
  const labels = guard.heat_key.labels.map((label) => createElement("span", { textContent: label }));
  getElement("legend-labels").replaceChildren(...labels);
}

export function showSignInForm(error) {
  guard = null;
  getElement("sign-in").hidden = false;
  setStatus(error.message);
}

export function describeError(error) {
  if (error.name === "TimeoutError") return "the service did not answer in time";
  return error instanceof TypeError ? "the service could not be reached" : error.message;
}
