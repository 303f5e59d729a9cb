// Keeps ticks and their reason while the reader searches, filters or turns the page. A tick's id names its worker and its
// halt, so it can come back to no other.

const KEY = "ticks";
const form = document.querySelector("[data-ticks]");
// A browser may forbid storage, and the page must refresh all the same.
let storage;
try { storage = sessionStorage; } catch {}
const saved = JSON.parse(storage?.getItem(KEY) ?? null);
// Those whose rows are not in this view. The next refresh brings them, in a group of their own.
let awaited = [];

export const awaitedRows = () => awaited.map((id) => id.split("-")[1]);

export function restoreTicks({ last }) {
  const boxes = awaited.map((id) => document.getElementById(id));
  for (const box of boxes) if (box) box.checked = true;
  awaited = last ? [] : awaited.filter((_, place) => !boxes[place]);
}

if (form && saved?.action === form.action) {
  awaited = saved.ids;
  if (awaited.length) form.reason.value = saved.reason;
  restoreTicks({ last: false });
}

addEventListener("pagehide", () => {
  if (!form?.reason) return;
  const ids = [...form.querySelectorAll("[name=worker]:checked")].map(({ id }) => id);
  storage?.setItem(KEY, JSON.stringify({ action: form.action, ids: [...ids, ...awaited], reason: form.reason.value }));
});

document.querySelector("[data-ends-ticks]")?.addEventListener("submit", () => storage?.removeItem(KEY));
