// A worker for Node.js 18 or newer, with no dependencies.
//
//   oarlock serve --dev
//   node examples/http/worker.mjs

import { setTimeout as sleep } from "node:timers/promises";

const URL = process.env.OARLOCK_URL ?? "http://localhost:8000";
const TOKEN = process.env.OARLOCK_WORKER_TOKEN ?? "dev";
const QUEUE = process.env.OARLOCK_QUEUE ?? "default";
const CONCURRENCY = 4;
const LEASE_SECS = 30;

// `signal` aborts when the job is cancelled or its lease is lost.
const handlers = new Map([
  [
    "greet",
    async ({ name }, signal) => {
      await sleep(100, undefined, { signal });
      return { greeting: `Hello, ${name}` };
    },
  ],
]);

async function post(path, body, signal) {
  const response = await fetch(`${URL}/api/v1${path}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${TOKEN}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  const text = await response.text();
  if (!response.ok) throw Object.assign(new Error(`${response.status} ${text}`), { status: response.status });
  return text && JSON.parse(text);
}

async function attempt(job, signal) {
  const handler = handlers.get(job.task_name);
  if (!handler) return ["fail", { error: `no handler for ${job.task_name}`, retryable: false }];
  try {
    return ["complete", { result: await handler(job.payload, signal) }];
  } catch (error) {
    return ["fail", { error: String(error), traceback: error?.stack }];
  }
}

async function run({ job, lease_token }) {
  const lost = new AbortController();
  const heartbeat = setInterval(async () => {
    try {
      const { status } = await post(`/jobs/${job.id}/heartbeat`, { lease_token, extend_secs: LEASE_SECS });
      if (status !== "running") lost.abort();
    } catch (error) {
      if (error.status === 404 || error.status === 409) lost.abort();
    }
  }, (LEASE_SECS * 1000) / 3);
  try {
    const [action, report] = await attempt(job, lost.signal);
    if (lost.signal.aborted) return;
    // If this report never arrives, the lease runs out and the job is tried again.
    await post(`/jobs/${job.id}/${action}`, { lease_token, ...report });
    console.log(`${job.task_name} ${job.id}: ${action}`);
  } finally {
    clearInterval(heartbeat);
  }
}

// A signal ends the long polls, and lets the jobs in hand finish.
const stopping = new AbortController();
for (const name of ["SIGINT", "SIGTERM"]) process.once(name, () => stopping.abort());

async function work() {
  const path = `/queues/${encodeURIComponent(QUEUE)}/lease`;
  while (!stopping.signal.aborted) {
    try {
      const { jobs } = await post(path, { lease_secs: LEASE_SECS, wait_secs: 30 }, stopping.signal);
      for (const leased of jobs) await run(leased);
    } catch (error) {
      if (error.status === 401 || error.status === 403) throw error;
      if (stopping.signal.aborted) return;
      console.error(error.message);
      await sleep(1000);
    }
  }
}

await Promise.all(Array.from({ length: CONCURRENCY }, work));
