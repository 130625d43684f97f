// Posts forms without leaving the page, and shows the answer or the refusal beside them. All of it is set as text.

import { FIELDS, hasUnsavedEdits, isEdited, revertLater } from "./fields.js";

const TOAST_MS = 5000;
const sending = new WeakSet();
/** By form: its last request, until that succeeds. Sent again, it has the same id, so the service acts only once. */
const attempts = new WeakMap();
let toastTimer;

const fieldsOf = (form) => [...form.elements].filter((field) => field.matches(FIELDS));

export function handleForms(refresh) {
  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (form.getAttribute("method") !== "post") return;
    event.preventDefault();
    if (sending.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
    sending.add(form);
    await submit(form, event.submitter, refresh).finally(() => sending.delete(form));
  });
  // The service may answer between the two clicks of a double click, or while Enter is held down.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  });
  document.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
  });
  document.addEventListener("input", markEdits);
  document.addEventListener("reset", ({ target }) => {
    target.querySelector("output").textContent = "";
    setTimeout(markEdits); // The fields change only after this event.
  });
  addEventListener("beforeunload", (event) => hasUnsavedEdits(document) && event.preventDefault());
}

export function markEdits() {
  for (const form of document.querySelectorAll("form[data-edits]")) {
    const edits = fieldsOf(form).filter((field) => field.toggleAttribute("data-edited", isEdited(field)));
    form.toggleAttribute("data-edited", edits.length > 0);
  }
}

async function submit(form, submitter, refresh) {
  const output = form.querySelector("output");
  const say = (kind, ...parts) => {
    output.className = kind;
    output.replaceChildren(...parts);
    if (parts.length) output.scrollIntoView({ block: "nearest" });
  };
  const revertSent = revertLater(fieldsOf(form));
  say("working", "Working…");
  const answer = await post(form, submitter);
  if (answer.error) return say("refused", answer.error.message.replace(/^./, (first) => first.toUpperCase()));
  if (answer.go) return location.assign(answer.go); // Until that page loads, the form can still be sent again.
  attempts.delete(form);
  if (answer.secret) {
    say("secret", `${answer.message} Copy it now, since it is not shown again: `, element("code", answer.secret));
  } else {
    say("links", ...Object.entries(answer.links ?? {}).map(([name, href]) => element("a", name, { href })));
  }
  await refresh();
  revertSent();
  markEdits();
  if (answer.message) toast(answer.message);
}

async function post(form, submitter) {
  const body = new URLSearchParams(new FormData(form, submitter));
  if (form.hasAttribute("data-edits")) {
    // An untouched field would write back a value that someone else may have changed since.
    for (const field of fieldsOf(form)) if (!isEdited(field)) body.delete(field.name);
  }
  if (attempts.get(form)?.body !== String(body)) {
    attempts.set(form, { body: String(body), id: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  body.set("request_id", attempts.get(form).id);
  try {
    return await (await fetch(form.getAttribute("action"), { method: "POST", body })).json();
  } catch {
    return { error: { message: "the service did not answer, so this may or may not have been done" } };
  }
}

function toast(message) {
  const line = document.getElementById("toast");
  line.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => line.replaceChildren(), TOAST_MS);
}

function element(tag, textContent, properties) {
  return Object.assign(document.createElement(tag), { textContent }, properties);
}
