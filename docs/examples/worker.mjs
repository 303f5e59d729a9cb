// A worker with a guard of its own, for Node 18 or later: fleetcontrol check-guard -- node worker.mjs
import { randomUUID } from "node:crypto";
import { uptime } from "node:os"; // It counts system sleep, as a lease must.
import { setTimeout as sleep } from "node:timers/promises";

const { FLEETCONTROL_URL, FLEETCONTROL_TOKEN, FLEETCONTROL_WORKER_ID = "node-worker" } = process.env;
const instance = randomUUID(), STRICTNESS = ["run", "pause", "stop"];
let row = null, state = "run", epoch = 0, leaseEnds = -Infinity, inFlight = 0, said = null;

async function call(path, token, body) {
  const answer = await fetch(`${FLEETCONTROL_URL}/api/v1${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(25_000),
  });
  if (answer.status === 401) [row, leaseEnds, said] = [null, -Infinity, null];
  if (!answer.ok) throw new Error(`${path.split("?")[0]} answered ${answer.status}`);
  return { body: await answer.json(), nonce: answer.headers.get("Fleetcontrol-Nonce") };
}

async function poll() {
  row ??= (await call("/workers", FLEETCONTROL_TOKEN, { worker_id: FLEETCONTROL_WORKER_ID, instance })).body;
  const nonce = randomUUID(), sentAt = uptime(), wait = sentAt < leaseEnds ? 15 : 0;
  const { body: feed, nonce: echoed } = await call(`/feed?after=${epoch}&wait=${wait}&nonce=${nonce}`, row.token);
  const change = STRICTNESS.indexOf(feed.state) - STRICTNESS.indexOf(state);
  const trusted = echoed === nonce && (change < 0 ? feed.stop_epoch > epoch : feed.stop_epoch >= epoch);
  if (trusted || change > 0) [state, epoch] = [feed.state, Math.max(epoch, feed.stop_epoch)];
  if (!trusted) throw new Error("the feed's answer is stale");
  leaseEnds = sentAt + feed.lease_seconds;
}

async function acknowledge() {
  const claim = { enforced_epoch: epoch, believes_stopped: state !== "run" && inFlight === 0 };
  if (!row || !epoch || JSON.stringify(claim) === said) return sleep(50);
  await call("/acks", row.token, { worker_id: FLEETCONTROL_WORKER_ID, seq: ++row.seq, ...claim });
  said = JSON.stringify(claim);
}

// Nothing is awaited between the check and the count, so they are one step.
async function guarded(action) {
  if (state !== "run" || uptime() >= leaseEnds) return sleep(100);
  inFlight++;
  try {
    await action();
  } finally {
    inFlight--;
  }
}

async function forever(step) {
  for (;;) await step().catch((error) => (console.error(error.message), sleep(500 + 500 * Math.random())));
}

forever(poll);
forever(acknowledge);
forever(() => guarded(async () => (await fetch(process.env.FLEETCONTROL_CHECK_URL)).text())); // Your work goes here.
