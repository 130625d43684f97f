// The address holds what a page shows: its filters, order and selection. The server renders the controls from it, so
// a reload, a shared link and an export all agree with the screen.

import { FIELDS, isEdited, revertLater } from "./fields.js";

const TYPING_PAUSE_MS = 250;

const isControl = (field) => field.name && field.closest("[data-view]");
const controls = () => [...document.querySelectorAll(FIELDS)].filter(isControl);

export function handleAddress(refresh) {
  let timer;
  const changed = (field) => {
    history.replaceState(null, "", addressWith(field));
    clearTimeout(timer);
    timer = setTimeout(refresh, field.matches("select, [type=checkbox], [type=radio]") ? 0 : TYPING_PAUSE_MS);
  };
  document.addEventListener("input", ({ target }) => isControl(target) && changed(target));
  controls().filter(isEdited).forEach(changed); // The user may have been quicker than this script.
  document.addEventListener("submit", (event) => {
    if (!event.target.matches("[data-view]")) return;
    event.preventDefault();
    refresh();
  });

  const follow = () => refresh().then(revertLater(controls()));
  addEventListener("popstate", follow);
  for (const type of ["click", "auxclick", "contextmenu"]) {
    document.addEventListener(type, async (event) => {
      const link = event.target.closest("a[data-sets]");
      if (!link) return;
      link.search = queryOf(link);
      const elsewhere = type !== "click" || event.ctrlKey || event.metaKey || event.shiftKey;
      // The browser asks about unsaved edits only when it loads a new page, and that goes for Back too.
      if (elsewhere || link.pathname !== location.pathname || document.querySelector("form[data-edits]")) return;
      event.preventDefault();
      const anchor = link.hash.slice(1);
      history.pushState(null, "", link.pathname + link.search);
      await follow();
      document.getElementById(anchor)?.scrollIntoView();
    });
  }
}

function addressWith(field) {
  const address = new URL(location.href);
  const query = address.searchParams;
  for (const name of words(field.closest("[data-view]").dataset.view)) query.delete(name);
  // Checkboxes of one name make a set, which may also have members on other pages.
  if (field.type === "checkbox") query.delete(field.name, field.value);
  else query.delete(field.name);
  if (field.type === "checkbox" ? field.checked : field.value) query.append(field.name, field.value);
  return address;
}

/** The present query with the names that the link sets, since a control may have changed after it was rendered. */
function queryOf(link) {
  const [query, own] = [new URLSearchParams(location.search), new URLSearchParams(link.search)];
  for (const name of words(link.dataset.sets)) {
    query.delete(name);
    for (const value of own.getAll(name)) query.append(name, value);
  }
  return query;
}

const words = (text) => text.split(" ").filter(Boolean);
