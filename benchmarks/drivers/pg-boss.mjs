// pg-boss, fetching in large batches without pause and woken by notifications.

import { DATABASE, main, observe, requirePeer } from "./protocol.mjs";

const { PgBoss } = requirePeer("pg-boss");

const QUEUE = "job";
const withoutUpkeep = { supervise: false, schedule: false };

function start(options) {
  const boss = new PgBoss({ connectionString: DATABASE, ...options });
  boss.on("error", console.error);
  return boss.start();
}

await main({
  async install() {
    const boss = await start(withoutUpkeep);
    await boss.createQueue(QUEUE, { notify: true });
    await boss.stop();
  },

  async connect(connections) {
    const boss = await start({ ...withoutUpkeep, max: connections });
    return {
      enqueue: (n) => boss.send(QUEUE, { n }),
      enqueueMany: (numbers) => boss.insert(QUEUE, numbers.map((n) => ({ data: { n } }))),
      close: () => boss.stop(),
    };
  },

  async work() {
    const boss = await start({ useListenNotify: true, schedule: false });
    // The fastest of batches from 500 to 2,000 and one to four fetchers. One fetcher is half as fast.
    const fetching = { batchSize: 1000, burstWhenBatchFull: true, localConcurrency: 2 };
    await boss.work(QUEUE, fetching, async (jobs) => jobs.forEach((job) => observe(job.data.n)));
  },
});
