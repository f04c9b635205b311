// What every Node driver shares. protocol.py is its twin, and describes the commands.

import { appendFileSync } from "node:fs";
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";

export const DATABASE = process.env.BENCH_DATABASE;
export const OPTIONS = JSON.parse(process.env.BENCH_OPTIONS);

// A driver runs in the directory where its system is installed.
export const requirePeer = createRequire(`${process.cwd()}/`);

const now = () => performance.now() / 1000;
const microseconds = () => Number(process.hrtime.bigint() / 1000n);
const range = (first, end) => Array.from({ length: end - first }, (_, offset) => first + offset);
const report = (...numbers) => appendFileSync(OPTIONS.report_to, `${numbers.join(" ")}\n`);

function reportDelay(sent) {
  report(sent, microseconds() - sent);
}

function milestoneReporter(milestones) {
  let started = 0;
  return () => {
    if (milestones.has(++started)) report(started, Date.now() / 1000);
  };
}

export const observe = OPTIONS.milestones ? milestoneReporter(new Set(OPTIONS.milestones)) : reportDelay;

async function bulk(producer, { jobs, batch, warm_up = 0 }) {
  for (let call = 0; call < warm_up; call++) await producer.enqueueMany(range(0, batch));
  const began = now();
  for (let first = 0; first < jobs; first += batch) {
    await producer.enqueueMany(range(first, Math.min(first + batch, jobs)));
  }
  return jobs / (now() - began);
}

async function singly(producer, { connections, seconds, warm_up }) {
  const onEveryConnection = (loop) => Promise.all(range(0, connections).map(loop));
  await onEveryConnection(async () => {
    for (const number of range(0, Math.floor(warm_up / connections))) await producer.enqueue(number);
  });
  const began = now();
  let sent = 0;
  await onEveryConnection(async () => {
    while (now() < began + seconds) await producer.enqueue(sent++);
  });
  return sent / (now() - began);
}

async function trickle(producer, { gaps }) {
  for (const gap of gaps) {
    await sleep(gap * (0.5 + Math.random()) * 1000);
    await producer.enqueue(microseconds());
  }
}

async function stream(producer, { batches, batch, period }) {
  const began = now();
  for (let number = 1; number <= batches; number++) {
    await sleep(Math.max(0, began + number * period - now()) * 1000);
    await producer.enqueueMany(Array(batch).fill(microseconds()));
  }
  return (batches * batch) / (now() - began);
}

export async function main({ install, connect, work }) {
  const [command, parameters] = [process.argv[2], JSON.parse(process.argv[3])];
  if (command === "work") return work();
  let answer;
  if (command === "install") {
    await install();
  } else {
    const producer = await connect(parameters.connections ?? 1);
    answer = await { bulk, singly, trickle, stream }[command](producer, parameters);
    await producer.close();
  }
  console.log(JSON.stringify(answer ?? null));
}
