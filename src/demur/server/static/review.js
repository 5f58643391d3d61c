// The review page: shows the queue of waiting cases, submits reviews, and renders the trend.

import {
  AuthenticationError,
  appendElement,
  createElement,
  describeError,
  fetchJson,
  formatCount,
  formatLabel,
  formatPercent,
  getElement,
  guard,
  loadGuard,
  NO_FINDING,
  setStatus,
  showSignInForm,
} from "./common.js";

const QUEUE_POLL_SECONDS = 15;
const TREND_POLL_SECONDS = 120;
const MAX_WEEKS = 12;
const MAX_CLASS_SHORTCUTS = 9;
const BUTTON_IDS_BY_KEY = { c: "confirm", n: "new-class", j: "junk", s: "skip", u: "undo", enter: "save-findings" };

let queue = [];
let classNames = [];
/** The response of `GET /cases/{case}` for the case on the screen. */
let currentCase = null;
let isBusy = false;
/** Incremented whenever the case or the frame changes, so that a stale frame response is discarded. */
let frameRequestId = 0;
const undoStack = [];
/** For a multi-label guard, the findings that are toggled on for the case on the screen. */
let selectedFindings = new Set();

async function fetchOrThrow(path, options) {
  const { ok, headers, body } = await fetchJson(path, options);
  if (!ok) throw new Error(typeof body.detail === "string" ? body.detail : "the service refused that");
  return { body, headers };
}

async function fetchFrameImage(caseDetails, frameIndex) {
  return (await fetchOrThrow(`cases/${caseDetails.case}/frames/${frameIndex}`)).body.image;
}

async function postReview(caseId, review) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(review) };
  return (await fetchOrThrow(`cases/${caseId}/review`, options)).body;
}

/** Run `action` unless another is running, so that a second key press cannot review a case that was not displayed. */
async function runExclusively(action) {
  if (isBusy) return;
  getElement("main").ariaBusy = isBusy = true;
  try {
    if (!guard) await loadGuard();
    await action();
    setStatus("");
  } catch (error) {
    if (error instanceof AuthenticationError) showSignInForm(error);
    else setStatus(`That did not go through: ${describeError(error)}.`);
  }
  getElement("main").ariaBusy = isBusy = false;
}

function getGroupHeading(row, groupSize) {
  if (row.decision === "error") return "Could not be judged";
  if (row.decision === "accept") return "Random checks of accepted cases";
  return row.group !== null && groupSize > 1 ? `${groupSize} that look alike` : "Deferred";
}

function renderQueue() {
  const list = getElement("queue");
  const getGroupKey = (row) => `${row.decision} ${row.group}`;
  let previousSection = null;
  list.replaceChildren();
  for (const row of queue) {
    const heading = getGroupHeading(row, queue.filter((other) => getGroupKey(other) === getGroupKey(row)).length);
    const section = heading === "Deferred" ? heading : getGroupKey(row);
    if (section !== previousSection) appendElement(list, "h3", { textContent: heading });
    previousSection = section;
    const title = `Case ${row.case}`;
    const button = appendElement(list, "button", { title, onclick: () => runExclusively(() => openCase(row.case)) });
    if (row.case === currentCase?.case) button.setAttribute("aria-current", "true");
    if (row.thumbnail) appendElement(button, "img", { src: row.thumbnail, alt: title });
    else button.textContent = title;
  }
}

async function loadQueue() {
  const [cases, classes] = await Promise.all([fetchOrThrow("cases?thumbnails=true"), fetchOrThrow("classes")]);
  const count = +cases.headers.get("X-Total-Count");
  queue = cases.body;
  classNames = classes.body;
  getElement("case-count").textContent = count ? `${formatCount(count, "case")} to review` : "No case is waiting";
  renderQueue();
}

function renderTrendTable(table, title, rows, getRowName) {
  const appendRow = (tag, cells) =>
    appendElement(table, "tr").append(...cells.map((text) => createElement(tag, { textContent: text })));
  table.replaceChildren();
  appendRow("th", [title, "Cases", "Deferred", "Not judged", "Wrong in checks"]);
  for (const row of rows) {
    const deferralRate = row.cases ? formatPercent(row.deferred / row.cases) : "–";
    const checks = row.checked ? `${row.wrong} of ${row.checked}` : "–";
    appendRow("td", [getRowName(row), row.cases, deferralRate, row.errors, checks]);
  }
}

async function loadTrend() {
  const { body: trend } = await fetchOrThrow("trend");
  const getDeviceName = (row) => row.device || "Unnamed device";
  renderTrendTable(getElement("weeks"), "Week of", trend.weeks.slice(0, MAX_WEEKS), (row) => row.week);
  renderTrendTable(getElement("devices"), "Device", trend.devices, getDeviceName);
  const driftedDevices = trend.devices.filter((row) => row.drift_since);
  const alarmTimes = [trend, ...driftedDevices]
    .map((row) => row.drift_since)
    .filter(Boolean)
    .sort();
  const source = driftedDevices.length ? ` from ${driftedDevices.map(getDeviceName).join(", ")}` : "";
  getElement("drift-alarm").textContent =
    `Drift: since ${alarmTimes[0]?.slice(0, 10)}, more images${source} are unfamiliar than ` +
    "chance explains. Tell whoever looks after this guard.";
  getElement("drift-alarm").hidden = !alarmTimes.length;
  getElement("trend").hidden = !trend.weeks.length;
}

const addShortcutHint = (button, key) => button.prepend(createElement("kbd", { textContent: key }));
const joinSelectedFindings = (...newNames) => [...selectedFindings, ...newNames].join("|") || NO_FINDING;

function renderSelectedFindings() {
  for (const button of getElement("classes").children) button.ariaPressed = selectedFindings.has(button.value);
  getElement("save-findings").textContent = `Save: ${joinSelectedFindings()}`;
  addShortcutHint(getElement("save-findings"), "Enter");
}

function toggleFinding(name) {
  if (!selectedFindings.delete(name)) selectedFindings.add(name);
  renderSelectedFindings();
}

function renderReviewButtons(predictedLabel) {
  const isMultiLabel = Boolean(guard.finding_thresholds);
  const predictedNames = isMultiLabel ? (predictedLabel ?? "").split("|") : [];
  selectedFindings = new Set(classNames.filter((name) => predictedNames.includes(name)));
  getElement("classes").replaceChildren();
  for (const [index, label] of classNames.entries()) {
    const onclick = () => (isMultiLabel ? toggleFinding(label) : submitReview({ label }));
    const button = appendElement(getElement("classes"), "button", { textContent: label, value: label, onclick });
    if (index < MAX_CLASS_SHORTCUTS) addShortcutHint(button, index + 1);
  }
  getElement("save-findings").hidden = !isMultiLabel;
  if (isMultiLabel) renderSelectedFindings();
  getElement("confirm").hidden = predictedLabel === null;
  getElement("confirm").textContent = `Confirm the guard's guess: ${formatLabel(predictedLabel)}`;
  addShortcutHint(getElement("confirm"), "C");
  getElement("new-class-form").hidden = true;
}

function renderFrame(caseDetails, frameIndex, image) {
  const heatMap = caseDetails.heat_map;
  const isWorst = frameIndex === caseDetails.worst;
  Object.assign(getElement("image"), { hidden: !image, src: image ?? "" });
  Object.assign(getElement("heat-map"), { hidden: !heatMap || !isWorst, src: heatMap ?? "" });
  getElement("legend").hidden = !heatMap;
  const suffix = !image ? ", whose picture was not kept" : isWorst ? ", the least familiar" : "";
  getElement("frame-label").textContent = `frame ${frameIndex + 1} of ${caseDetails.frame_count}${suffix}`;
}

function renderCase(caseDetails, image) {
  const { label, reason, p_value: pValue } = caseDetails;
  const titles = {
    accept: `Random check: accepted as ${formatLabel(label)}`,
    defer: `Deferred: ${reason}`,
    error: `Not judged: ${reason}`,
  };
  const details = [
    `Case ${caseDetails.case}`,
    caseDetails.patient || caseDetails.path,
    caseDetails.device,
    new Date(caseDetails.received).toLocaleString(),
    pValue === null ? "" : `${formatPercent(pValue)} of known images look as unusual`,
  ];
  const activeReviews = caseDetails.reviews
    .filter((review) => review.stands)
    .map((review) => `${review.reviewer || "someone"} said ${review.label ?? "junk"}`);
  getElement("case-title").textContent = titles[caseDetails.decision];
  getElement("case-details").textContent = details.filter(Boolean).join(" · ");
  getElement("other-reviews").hidden = !activeReviews.length;
  getElement("other-reviews").textContent =
    `Already reviewed: ${activeReviews.join("; ")}. Your answer will settle it.`;
  Object.assign(getElement("frame-slider"), { max: caseDetails.frame_count - 1, value: caseDetails.worst });
  getElement("frame-controls").hidden = caseDetails.frame_count < 2;
  renderFrame(caseDetails, caseDetails.worst, image);
  renderReviewButtons(label);
}

/** Display a case, or none if `caseId` is undefined. The DOM changes only once the case and its image have loaded. */
async function openCase(caseId) {
  const caseDetails = caseId ? (await fetchOrThrow(`cases/${caseId}`)).body : null;
  const image = caseDetails && (await fetchFrameImage(caseDetails, caseDetails.worst));
  currentCase = caseDetails;
  frameRequestId++;
  getElement("case").hidden = !caseDetails;
  renderQueue();
  if (caseDetails) renderCase(caseDetails, image);
}

async function selectFrame(frameIndex) {
  const requestId = ++frameRequestId;
  const image = await fetchFrameImage(currentCase, frameIndex).catch(() => null);
  if (requestId === frameRequestId) renderFrame(currentCase, frameIndex, image);
}

/** Return the ids of the other waiting cases, starting after the current case and wrapping around. */
function getNextCaseIds() {
  const index = queue.findIndex((row) => row.case === currentCase?.case);
  return [...queue.slice(index + 1), ...queue.slice(0, Math.max(0, index))].map((row) => row.case);
}

function renderUndoBar() {
  getElement("last-review").textContent = undoStack.at(-1)?.message ?? "";
  getElement("undo-bar").hidden = !undoStack.length;
}

function submitReview(review) {
  const reviewer = getElement("reviewer").value.trim();
  if (!reviewer) {
    setStatus("Enter your name first; it is kept with each review.");
    return getElement("reviewer").focus();
  }
  runExclusively(async () => {
    const nextCaseIds = getNextCaseIds();
    const seen = currentCase.reviews.at(-1)?.number ?? 0;
    const saved = await postReview(currentCase.case, { ...review, reviewer, seen });
    const result = saved.review ?? "saved, but another reviewer differs, so it still waits";
    undoStack.push({ caseId: saved.case, reviewer, message: `Case ${saved.case}: ${result}.` });
    renderUndoBar();
    await loadQueue();
    await openCase(nextCaseIds.find((caseId) => queue.some((row) => row.case === caseId)) ?? queue[0]?.case);
  });
}

async function undoReview() {
  const { caseId, reviewer } = undoStack.at(-1);
  await postReview(caseId, { review: "undo", reviewer });
  undoStack.pop();
  renderUndoBar();
  await loadQueue();
  await openCase(caseId);
}

/** Reload the queue. A case that is on the screen is never replaced by polling. */
async function refreshQueue() {
  await loadQueue();
  if (!currentCase) await runExclusively(() => openCase(queue[0]?.case));
}

async function loadPage() {
  await loadQueue();
  await openCase(queue[0]?.case);
  await loadTrend();
}

function handleKeyDown(event) {
  const isTyping = event.target.matches("input:not([type=range])");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (key === "enter" && event.target.matches("button")) return;
  const frameStep = { arrowleft: -1, arrowright: 1 }[key];
  const button = getElement(BUTTON_IDS_BY_KEY[key]) ?? getElement("classes").children[key - 1];
  if (frameStep && currentCase) {
    getElement("frame-slider").stepUp(frameStep);
    selectFrame(+getElement("frame-slider").value);
  } else if (button?.offsetParent) button.click();
  else return;
  event.preventDefault();
}

function startPolling(load, intervalSeconds) {
  setInterval(() => guard && !isBusy && load().catch(() => {}), 1000 * intervalSeconds);
}

const newClassInput = getElement("new-class-name");
getElement("confirm").onclick = () => submitReview({ review: "confirm" });
getElement("save-findings").onclick = () => submitReview({ label: joinSelectedFindings() });
getElement("junk").onclick = () => submitReview({ review: "junk" });
getElement("skip").onclick = () => runExclusively(() => openCase(getNextCaseIds()[0] ?? currentCase.case));
getElement("undo").onclick = () => runExclusively(undoReview);
getElement("new-class").onclick = () => {
  getElement("new-class-form").hidden = false;
  newClassInput.value = "";
  newClassInput.focus();
};
getElement("new-class-form").onsubmit = (event) => {
  event.preventDefault();
  if (newClassInput.value.trim()) submitReview({ label: joinSelectedFindings(newClassInput.value) });
  newClassInput.blur();
};
getElement("frame-slider").oninput = (event) => selectFrame(+event.target.value);
getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  getElement("token").blur();
  runExclusively(loadPage);
};
getElement("reviewer").value = sessionStorage.reviewer ?? "";
getElement("reviewer").onchange = (event) => {
  sessionStorage.reviewer = event.target.value;
  event.target.blur();
};
// A clicked button gives up the focus, so that Enter saves the findings and does not click it again.
document.onclick = (event) => {
  if (event.detail) event.target.closest("button")?.blur();
};
document.onkeydown = handleKeyDown;
startPolling(refreshQueue, QUEUE_POLL_SECONDS);
startPolling(loadTrend, TREND_POLL_SECONDS);
runExclusively(loadPage);
