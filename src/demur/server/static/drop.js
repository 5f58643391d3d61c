// The drop page: uploads files one at a time to `POST /verdict`, and renders a card for each.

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
  setStatus,
  showSignInForm,
  TIMEOUT_SECONDS,
} from "./common.js";

const TITLES = { accept: "Accepted", defer: "Deferred: ask a person", error: "Not scored: ask a person" };
const TIMEOUT_SECONDS_PER_MEGABYTE = 10;
const IGNORED_NAMES = /^(\..*|__MACOSX|Thumbs\.db|desktop\.ini|DICOMDIR)$/i;

/** An upload is `{ file, name }`. It is pending until it also has a `verdict` and a `card`. */
let uploads = [];
let isProcessing = false;

async function requestVerdict(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    return { decision: "error", reason: "the browser cannot read it" };
  }
  if (file.size > guard.upload_bytes) {
    return { decision: "error", reason: `it is larger than the limit of ${guard.upload_bytes / 1e6} MB` };
  }
  const form = new FormData();
  form.append("files", file);
  const timeoutSeconds = TIMEOUT_SECONDS + Math.round((TIMEOUT_SECONDS_PER_MEGABYTE * file.size) / 1e6);
  const { ok, body } = await fetchJson("verdict", { method: "POST", body: form }, timeoutSeconds);
  return ok ? body : { decision: "error", reason: body.detail };
}

function formatDetails(verdict) {
  const details = [];
  const prefix = verdict.decision === "accept" ? "least familiar: " : "";
  const isDeferred = verdict.decision === "defer";
  if (verdict.frames > 1) details.push(`${prefix}frame ${verdict.frame} of ${verdict.frames}`);
  if (isDeferred && verdict.deferred_frames > 1) details.push(`${verdict.deferred_frames} frames stand out`);
  if (verdict.p_value != null) details.push(`p = ${verdict.p_value.toPrecision(2)}`);
  const labelTitle = guard?.finding_thresholds ? "best guess" : "nearest class";
  if (isDeferred) details.push(`${labelTitle}: ${formatLabel(verdict.label)}`);
  return details.join(" · ");
}

function createCard(name, verdict) {
  const card = createElement("article", { className: verdict.decision });
  const isAccepted = verdict.decision === "accept";
  const body = isAccepted ? appendElement(card, "details", { open: uploads.length === 1 }) : card;
  const header = isAccepted ? appendElement(body, "summary") : body;
  const result = isAccepted ? `${formatLabel(verdict.label)} (${formatPercent(verdict.confidence)})` : verdict.reason;
  appendElement(header, "h2", { textContent: TITLES[verdict.decision] });
  appendElement(header, "p", { textContent: `${name}: ${result}` });
  appendElement(body, "p", { className: "note", textContent: formatDetails(verdict) });
  const images = appendElement(body, "div", { className: "images" });
  if (verdict.image) appendElement(images, "img", { src: verdict.image, alt: "The image as the model sees it" });
  if (verdict.heat_map) appendElement(images, "img", { src: verdict.heat_map, alt: "Its heat map" });
  return card;
}

function setVerdict(upload, verdict) {
  upload.verdict = verdict;
  upload.card = createCard(upload.name, verdict);
}

function renderResults() {
  const finished = uploads.filter((upload) => upload.verdict);
  const accepted = finished.filter((upload) => upload.verdict.decision === "accept");
  const flagged = finished.filter((upload) => upload.verdict.decision !== "accept");
  flagged.sort((left, right) => (left.verdict.p_value ?? 0) - (right.verdict.p_value ?? 0));
  getElement("flagged").replaceChildren(...flagged.map((upload) => upload.card));
  getElement("accepted").replaceChildren(...accepted.map((upload) => upload.card));
  const pendingCount = uploads.length - finished.length;
  const progress = pendingCount
    ? `${pendingCount} still to be scored…`
    : `${flagged.length || "none"} ${flagged.length > 1 ? "need" : "needs"} a person`;
  getElement("summary").textContent = `${formatCount(uploads.length, "file")}, ${progress}`;
  getElement("results").hidden = !uploads.length;
  getElement("legend").hidden = !finished.some((upload) => upload.verdict.heat_map);
  getElement("retry").hidden = !finished.some((upload) => upload.verdict.isRetryable);
}

function handleError(error) {
  if (error instanceof AuthenticationError) return showSignInForm(error);
  const reason = describeError(error);
  setStatus(`Scoring has stopped: ${reason}.`);
  for (const upload of uploads) {
    if (!upload.verdict) setVerdict(upload, { decision: "error", reason, isRetryable: true });
  }
}

/** Score the pending uploads in order, including those that are added meanwhile. */
async function processUploads() {
  renderResults();
  if (isProcessing) return;
  isProcessing = true;
  const findPending = () => uploads.find((upload) => !upload.verdict);
  try {
    if (!guard) await loadGuard();
    getElement(guard.keeps_cases ? "store-notice" : "no-store-notice").hidden = false;
    setStatus("");
    for (let upload = findPending(); upload; upload = findPending()) {
      setVerdict(upload, await requestVerdict(upload.file));
      renderResults();
    }
  } catch (error) {
    handleError(error);
  }
  isProcessing = false;
  renderResults();
}

function enqueueUploads(newUploads) {
  uploads.push(...newUploads);
  processUploads();
}

const createUpload = (file) => ({ file, name: file.name });

/** Return an upload for each file at or below a `FileSystemEntry`, sorted by name. */
async function collectUploads(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve) => entry.file(resolve, () => resolve(new File([], entry.name))));
    return [{ file, name: entry.fullPath.slice(1) }];
  }
  const reader = entry.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const children = [];
  for (let batch = await readBatch(); batch.length; batch = await readBatch()) {
    children.push(...batch.filter((child) => !IGNORED_NAMES.test(child.name)));
  }
  children.sort((left, right) => left.name.localeCompare(right.name));
  return (await Promise.all(children.map(collectUploads))).flat();
}

async function handleDrop(items) {
  // A DataTransferItem is valid only during its event, so all are read before the first `await`.
  const promises = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry ? collectUploads(entry) : [createUpload(item.getAsFile())];
    });
  try {
    const dropped = (await Promise.all(promises)).flat();
    if (dropped.length) enqueueUploads(dropped);
    else setStatus("What was dropped holds no files.");
  } catch {
    setStatus("The browser cannot read that folder; nothing in it was scored.");
  }
}

getElement("files").onchange = (event) => {
  enqueueUploads([...event.target.files].map(createUpload));
  event.target.value = "";
};
getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  processUploads();
};
getElement("clear").onclick = () => {
  uploads = [];
  renderResults();
};
getElement("retry").onclick = () => {
  for (const upload of uploads) if (upload.verdict?.isRetryable) upload.verdict = null;
  processUploads();
};
document.ondragover = (event) => {
  event.preventDefault();
  getElement("drop-zone").classList.add("drag-over");
};
document.ondragleave = () => getElement("drop-zone").classList.remove("drag-over");
document.ondrop = (event) => {
  event.preventDefault();
  document.ondragleave();
  handleDrop(event.dataTransfer.items);
};
processUploads();
