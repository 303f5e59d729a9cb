// Small conveniences. Every form works without them.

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
  const boxes = target.form.querySelectorAll(target.checked ? "[data-unaccounted]" : "[name=worker]");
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
