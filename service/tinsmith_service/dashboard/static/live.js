// Keeps a page live by fetching it again, and says so when that fails.

import { morphPage } from "./morph.js";

const PAUSE_MS = 3000;
const LONGEST_PAUSE_MS = 10000;
// The pause is at least this many times what a refresh took, so a busy service is asked less often.
const RESTRAINT = 100;
// These are true of the page itself, as when its run was deleted. After any other refusal the old page stays, unless it
// is a refusal too.
const FINAL_STATUSES = [200, 403, 404];

/** Returns a function that refreshes at once. Its promise settles when the page shows the present address. */
export function keepLive(onChange) {
  const main = document.getElementById("main");
  const notice = document.getElementById("stale");
  const isLive = main.hasAttribute("data-session");
  let freshAt = new Date();
  let timer;
  let latest;

  function refresh() {
    if (!isLive) return Promise.resolve();
    clearTimeout(timer);
    const [address, started] = [location.href, performance.now()];
    const mine = fetchPage(address).then((page) => {
      if (latest !== mine) return latest;
      if (address !== location.href) return refresh();
      apply(page);
      const pause = Math.max(PAUSE_MS, RESTRAINT * (performance.now() - started));
      timer = setTimeout(refreshIfSeen, Math.min(pause, LONGEST_PAUSE_MS));
    });
    return (latest = mine);
  }

  function refreshIfSeen() {
    if (!document.hidden) refresh();
  }

  function apply({ fresh, trouble }) {
    notice.hidden = !trouble;
    if (trouble) {
      const text = `What you see is out of date. It is from ${freshAt.toLocaleTimeString()}. ${trouble}`;
      if (notice.textContent !== text) notice.textContent = text;
    } else if (fresh.dataset.session === main.dataset.session) {
      freshAt = new Date();
      morphPage(main, fresh);
      onChange();
    } else {
      // The sign-in has ended, or another has replaced it in another tab. Nothing that was typed outlives it.
      main.replaceChildren();
      location.reload();
    }
  }

  document.addEventListener("visibilitychange", refreshIfSeen);
  timer = setTimeout(refreshIfSeen, PAUSE_MS);
  return refresh;
}

async function fetchPage(address) {
  const silence = "The service does not answer.";
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(LONGEST_PAUSE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("main");
    if (fresh && (FINAL_STATUSES.includes(response.status) || document.querySelector("[data-error]"))) return { fresh };
    return { trouble: page.querySelector("[data-error] .text")?.textContent ?? silence };
  } catch {
    return { trouble: silence };
  }
}
