// Makes the page equal to a fresh copy by changing only what differs. What is the user's stays: edited fields, the
// focus, open details and scroll positions. An element marked data-keep is filled by a script, and is left alone.

import { FIELDS, hasUnsavedEdits, isEdited, revert, show, shown } from "./fields.js";

export function morphPage(old, fresh) {
  const focused = [];
  for (let node = document.activeElement; old.contains(node); node = node.parentElement) focused.push(node);
  morphChildren(old, fresh, new Map([...landmarksIn(old), ...landmarksIn(fresh)]));
  // A row that moved has lost the focus. If the element is gone, the keyboard goes on from its nearest ancestor.
  const heir = focused.find((node) => node.isConnected && !node.matches(":disabled"));
  if (!heir || heir === document.activeElement) return;
  if (heir.tabIndex < 0) heir.tabIndex = -1;
  heir.focus({ preventScroll: true });
}

/** An element never turns into one of another identity, so typing cannot end up in another field or form. */
function identity(element) {
  // A form's fields shadow its properties, so these are read as attributes.
  const names = ["id", "name", "action", ...(element.matches("[type=checkbox], button") ? ["value"] : [])];
  return [element.nodeName, ...names.map((name) => element.getAttribute(name))].join();
}

/** For each element, what can be recognized in it. That finds a plain <div> again when others come before it. */
function landmarksIn(root) {
  const landmarks = new Map();
  for (const element of root.querySelectorAll(`[id], form, a, ${FIELDS}`)) {
    const landmark = identity(element) + element.getAttribute("href");
    for (let node = element; node !== root; node = node.parentElement) {
      landmarks.set(node, (landmarks.get(node) ?? new Set()).add(landmark));
    }
  }
  return landmarks;
}

/** Pairs each fresh child with the old one that it continues, and removes the old ones that are left over. */
function pairChildren(old, fresh, landmarks) {
  const free = Map.groupBy(old.children, identity);
  const related = (one, other) => [...(landmarks.get(one) ?? [])].some((each) => landmarks.get(other)?.has(each));
  const twins = new Map();
  for (const fits of [related, () => true]) {
    for (const child of fresh.children) {
      const candidates = twins.has(child) ? [] : (free.get(identity(child)) ?? []);
      const index = candidates.findIndex((candidate) => fits(candidate, child));
      if (index >= 0) twins.set(child, candidates.splice(index, 1)[0]);
    }
  }
  // A new row may have pushed one that is being edited onto the next page.
  for (const left of [...free.values()].flat()) if (!hasUnsavedEdits(left)) left.remove();
  return twins;
}

function morphChildren(old, fresh, landmarks) {
  const twins = pairChildren(old, fresh, landmarks);
  let next = old.firstChild;
  const dropText = () => {
    while (next && !(next instanceof Element)) {
      const text = next;
      next = text.nextSibling;
      text.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    const twin = twins.get(child);
    if (twin) {
      dropText();
      if (next === twin) next = next.nextSibling;
      else old.insertBefore(twin, next);
      morph(twin, child, landmarks);
    } else if (child instanceof Text && next instanceof Text) {
      if (next.data !== child.data) next.data = child.data;
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  dropText();
}

function morph(old, fresh, landmarks) {
  if (old.hasAttribute("data-keep") && fresh.hasAttribute("data-keep")) return;
  if (old instanceof HTMLDetailsElement) fresh.toggleAttribute("open", old.open);
  if (old.isEqualNode(fresh)) return;
  const isField = old.matches(FIELDS);
  const edit = isField && isEdited(old) ? shown(old) : null;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morphChildren(old, fresh, landmarks);
  if (edit !== null) show(old, edit);
  else if (isField) revert(old);
}
