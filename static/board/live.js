// Applies each answer that htmx polls for, and says so when they stop coming.

import { inUse, morph } from "./morph.js";
import { awaitedRows, restoreTicks } from "./ticks.js";
import { setClock, showTimes } from "./time.js";

const STALE_AFTER_MS = 3500;
const TROUBLE = { 401: "login", 403: "access", 404: "access" };
const refresher = document.getElementById("refresher");
// By the wall clock, which goes on while a laptop sleeps.
let heardAt = Date.now(), askedAt = Date.now();
let trouble = null;

function showTrouble() {
  const shown = trouble ?? (Math.abs(Date.now() - heardAt) > STALE_AFTER_MS ? "server" : null);
  document.body.classList.toggle("is-stale", shown !== null);
  for (const line of document.querySelectorAll("[data-stale]")) line.hidden = line.dataset.stale !== shown;
}

function apply(answer, { now, csrf }) {
  const recordsShown = () => [...document.querySelectorAll(".record")].map(({ id }) => id).join();
  const before = recordsShown();
  setClock(now);
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = answer.getElementById(region.id);
    if (fresh) morph(region, fresh);
  }
  restoreTicks({ last: true });
  // News of a decision is wrong once other records are in force.
  if (recordsShown() !== before) for (const news of document.querySelectorAll("[data-news]")) news.remove();
  showTimes(document);
  if (answer.querySelector("[data-live]:not(#banners)")) document.title = answer.title;
  // Logging in again in another tab changes the token, and a pause from this one must still go out.
  for (const input of document.getElementsByName("csrfmiddlewaretoken")) input.value = csrf;
}

refresher.addEventListener("htmx:configRequest", ({ detail }) => {
  const rows = [...document.querySelectorAll("[data-keep]")];
  const used = rows.filter((row) => inUse(row) || row.querySelector(":checked"));
  detail.headers["Board-Keep"] = [...used.map((row) => row.dataset.keep), ...awaitedRows()].join(",");
});

refresher.addEventListener("htmx:beforeSend", () => { askedAt = Date.now(); });

refresher.addEventListener("htmx:beforeSwap", ({ detail }) => { detail.shouldSwap = false; });

refresher.addEventListener("htmx:afterRequest", ({ detail: { xhr } }) => {
  const answer = new DOMParser().parseFromString(xhr.status === 200 ? xhr.responseText : "", "text/html");
  // A proxy's own page is no answer, whatever its status.
  const facts = answer.getElementById("refresher")?.dataset;
  trouble = TROUBLE[xhr.status] ?? null;
  if (facts) {
    apply(answer, facts);
    // An answer that was held up this long may be as old.
    if (Date.now() - askedAt < STALE_AFTER_MS) heardAt = Date.now();
  }
  showTrouble();
});

document.addEventListener("visibilitychange", () => {
  showTrouble();
  if (!document.hidden) htmx.trigger(refresher, "refresh");
});

setClock(refresher.dataset.now);
showTimes(document);
setInterval(() => {
  showTrouble();
  showTimes(document);
}, 250);
