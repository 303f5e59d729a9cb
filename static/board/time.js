// Times in the reader's zone, and ages and countdowns by the server's clock, since the reader's may be wrong.

const LOCAL = new Intl.DateTimeFormat(undefined, {
  year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
  hourCycle: "h23", timeZoneName: "short",
});
let serverAtZero = 0;

export function setClock(serverTime) {
  serverAtZero = Date.parse(serverTime) - performance.now();
}

// `_age` in board/tags.py says the same on the server.
function duration(seconds) {
  const minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} days`;
  if (hours) return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${Math.max(seconds, 0)} s`;
}

function words(style, moment) {
  if (style === "local") return LOCAL.format(moment);
  const left = Math.trunc((moment - serverAtZero - performance.now()) / 1000);
  if (style === "ago" || left <= 0) return `${duration(Math.max(-left, 0))} ago`;
  return left < 3600 ? `in ${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}` : `in ${duration(left)}`;
}

export function showTimes(root) {
  const selection = getSelection();
  for (const time of root.querySelectorAll("time[data-time]")) {
    const text = words(time.dataset.time, Date.parse(time.dateTime));
    const selected = !selection.isCollapsed && selection.containsNode(time, true);
    if (!selected && time.firstChild.data !== text) time.firstChild.data = text;
  }
}
