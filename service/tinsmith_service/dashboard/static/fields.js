// A field has two values: the server's, which is its default in the HTML, and the one on screen.
// It is edited while they differ, so no script has to remember what the user did.

export const FIELDS = "input:not([type=hidden]), select, textarea";

const isToggle = (field) => field.type === "checkbox" || field.type === "radio";

export const shown = (field) => (isToggle(field) ? field.checked : field.value);

export function show(field, value) {
  // Setting an equal value could move the caret.
  if (shown(field) !== value) field[isToggle(field) ? "checked" : "value"] = value;
}

function served(field) {
  if (isToggle(field)) return field.defaultChecked;
  if (!field.options) return field.defaultValue;
  return (field.querySelector("option[selected]") ?? field.options[0])?.value ?? "";
}

export const isEdited = (field) => shown(field) !== served(field) || field.validity.badInput;

export const hasUnsavedEdits = (root) => Boolean(root.querySelector("form[data-edited]"));

export const revert = (field) => show(field, served(field));

/** Returns a function that reverts the fields, except those that the user has changed again meanwhile. */
export function revertLater(fields) {
  const before = [...fields].map((field) => [field, shown(field)]);
  return () => before.forEach(([field, value]) => shown(field) === value && revert(field));
}
