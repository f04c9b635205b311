// BullMQ, with many jobs at once. It keeps finished jobs, unless the option `forget` is set.

import { DATABASE, OPTIONS, main, observe, requirePeer } from "./protocol.mjs";

const { Queue, Worker } = requirePeer("bullmq");

const QUEUE = "job";
const { hostname: host, port } = new URL(DATABASE);
const connection = { host, port: Number(port) };

await main({
  async install() {},

  // One connection, which sends without waiting for replies, however many callers there are.
  async connect() {
    const queue = new Queue(QUEUE, { connection });
    return {
      enqueue: (n) => queue.add("job", { n }),
      enqueueMany: (numbers) => queue.addBulk(numbers.map((n) => ({ name: "job", data: { n } }))),
      close: () => queue.close(),
    };
  },

  work() {
    const settings = { connection, concurrency: 500, ...(OPTIONS.forget && { removeOnComplete: { count: 0 } }) };
    new Worker(QUEUE, async (job) => observe(job.data.n), settings).on("error", console.error);
  },
});
