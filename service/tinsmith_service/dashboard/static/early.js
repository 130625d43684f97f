// Runs before the first paint, while the other scripts are still on their way.

// A chosen theme never flashes. Without a choice, the system's holds.
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

// A form that is sent this early waits for forms.js, or the browser would show its answer as raw JSON.
{
  const loading = new AbortController();
  const hold = (event) => {
    event.preventDefault();
    event.stopImmediatePropagation();
    loading.signal.onabort = () => setTimeout(() => event.target.requestSubmit(event.submitter));
  };
  document.addEventListener("submit", hold, { signal: loading.signal });
  document.addEventListener("DOMContentLoaded", () => loading.abort());
}
