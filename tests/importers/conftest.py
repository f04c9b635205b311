import pytest

from tests.importers.support import database, node

FILL_GRAPHILE = """
import { makeWorkerUtils, runMigrations, runOnce } from "graphile-worker";

const connectionString = process.env.DATABASE_URL;
await runMigrations({ connectionString, schema: "theirs" });
const utils = await makeWorkerUtils({ connectionString });
await utils.addJob("flaky", { n: 1 }, { jobKey: "retrying", maxAttempts: 3 });
await utils.addJob("flaky", { n: 2 }, { jobKey: "hopeless", maxAttempts: 1, queueName: "billing" });
await utils.addJob("done", {});
const flaky = () => { throw new Error("the bank said no"); };
await runOnce({ connectionString, taskList: { flaky, done() {} } });

await utils.addJob("echo", { "user-id": 7, class: "a", "": null, self: "é\\u0000" });
await utils.addJob("items", [1, 2], { jobKey: "list" });
await utils.addJob("items", [{ n: 3 }], { jobKey: "list" });
await utils.addJob("items", "text");
await utils.addJob("later", {}, {
  queueName: "billing", priority: -5, flags: ["gpu", "eu"], runAt: new Date("2090-01-02T03:04:05.678Z"),
});
await utils.addJob("later", { parked: true }, { jobKey: "line\\nbreak" });
await utils.withPgClient((client) => client.query(`
  set search_path = graphile_worker;
  select reschedule_jobs(array[id], 'infinity') from jobs where key like 'line%';
  select reschedule_jobs(array[id], '2090-01-01') from jobs where key = 'retrying'`));
await utils.release();
console.log("null");
"""


@pytest.fixture(scope="session")
def filled_by_graphile(server_url):
    """Not to be changed. The schema `theirs` is a second installation, which is empty."""
    with database(server_url) as url:
        node(FILL_GRAPHILE, url)
        yield url


@pytest.fixture
def graphile_url(server_url, filled_by_graphile):
    with database(server_url, copy_of=filled_by_graphile) as url:
        yield url
