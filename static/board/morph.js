// Makes a live element match the server's new copy while leaving alone what the reader is using: the focus, a
// selection, ticks, typed text and opened details all live on nodes that are kept, and never moved.

export function inUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(node, true));
}

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  copyAttributes(old, fresh);
  // time.js writes the text of a time, and a text area's is the reader's.
  if (!old.matches("time[data-time], textarea")) morphChildren(old, fresh);
}

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// Nodes pair up by id, and those with none by their kind, in order.
function kindOf(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data.trim() ? "text" : "space";
  return `${node.nodeName}#${node.id ?? ""}#${node.dataset?.time ?? ""}`;
}

function morphChildren(parent, fresh) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const kind = kindOf(node);
    if (!spare.has(kind)) spare.set(kind, []);
    spare.get(kind).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = spare.get(kindOf(node))?.shift();
    if (kept) morph(kept, node);
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  arrange(parent, wanted);
}

// Moving a node drops its focus and selection, so the others move around one that is in use.
function arrange(parent, wanted) {
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node !== next && node.parentNode === parent && inUse(node)) {
      const after = node.nextSibling;
      while (next !== node) {
        const passed = next;
        next = next.nextSibling;
        parent.insertBefore(passed, after);
      }
    }
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
