import { handleAddress } from "./address.js";
import { drawCharts, redrawCharts } from "./charts.js";
import { handleForms, markEdits } from "./forms.js";
import { keepLive } from "./live.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.addEventListener("change", redrawCharts);
document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : dark.matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
  redrawCharts();
});

// The demo's link carries its throwaway key after the #, which is never sent. It only fills the field in.
const key = new URLSearchParams(location.hash.slice(1)).get("key");
if (key) {
  history.replaceState(null, "", location.pathname + location.search);
  const field = document.getElementById("key");
  if (field) field.value = key;
}

const refresh = keepLive(() => {
  markEdits();
  drawCharts();
});
handleAddress(refresh);
handleForms(refresh);
drawCharts();
