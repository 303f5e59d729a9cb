// Small conveniences. Every form works without them.

// A form that is sent twice acts twice, and the browser shows only the second answer. So it is sent once, until its
// answer is so late that a reader may well want to send it again.
const RESEND_AFTER_MS = 10_000;
const sending = new Set();
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (sending.has(event.target)) return event.preventDefault();
  sending.add(event.target);
  setTimeout(() => sending.delete(event.target), RESEND_AFTER_MS);
});
addEventListener("pageshow", ({ persisted }) => persisted && sending.clear());

// After a quick answer, the second click of two lands on whichever button the next page has in that place.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

for (const button of document.querySelectorAll("[data-copy]")) {
  const source = document.getElementById(button.dataset.copy);
  button.hidden = false;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(source);
    // Over plain HTTP there is no clipboard, and the selection is left for the reader to copy.
    await navigator.clipboard?.writeText(source.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  });
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-tick-all]")) return;
  const boxes = target.form.querySelectorAll(target.checked ? "[data-unaccounted], [data-tick=with-all]" : "[name=worker], [data-tick]");
  for (const box of boxes) box.checked = target.checked;
});

// A new form offers the reader's own time zone.
for (const select of document.querySelectorAll("[data-own-zone]")) {
  const own = Intl.DateTimeFormat().resolvedOptions().timeZone;
  if ([...select.options].some(({ value }) => value === own)) select.value = own;
}

// Reloading a page that shows a new secret would send its form again, and make another.
if (document.querySelector("[data-once]")) history.replaceState(null, "", location.href);

document.querySelector("[aria-invalid=true]")?.focus();
