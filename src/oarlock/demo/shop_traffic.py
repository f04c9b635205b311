"""`oarlock demo --serve`: a steady stream of the shop's jobs, and the dashboard that shows them."""

import itertools
import math
import random
import threading

from oarlock.background import start_thread, suppress_and_log
from oarlock.demo import shop
from oarlock.demo.temporary_worker import DemoEnvironment
from oarlock.server import Server, uvicorn_runner

TENANTS = ["acme", "globex", "initech"]
ITEMS = ["kettle", "lamp", "notebook", "oar", "rope", "teapot"]


def serve(environment: DemoEnvironment, port: int) -> None:
    """Serve the dashboard and enqueue jobs until SIGINT or SIGTERM."""
    listener = uvicorn_runner.listen("127.0.0.1", port)
    server = Server(environment.app, dev=True)
    open_shop()
    environment.start_worker("--processes=2", "--concurrency=12", f"--queues={','.join(shop.SERVED_QUEUES)}")
    stopping = threading.Event()
    customers = start_thread("customers", lambda: _generate_traffic(stopping))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/ui/"
    print(
        f"The dashboard of a pretend shop is at {address}\nCtrl-C stops it, and removes its jobs.", flush=True
    )
    try:
        uvicorn_runner.serve(server, listener, access_log=False)
    finally:
        stopping.set()
        customers.join()


def open_shop() -> None:
    """Enqueue the first jobs. Some are stuck on purpose, for the user to find and fix."""
    shop.app.queues.pause("reports")
    shop.app.enqueue_many(shop.build_report.bind(kind) for kind in ("stock", "tax"))
    shop.app.start(shop.fulfilment(9999, ITEMS[:2], shop.BAD_CARD), tenant="globex")
    shop.app.enqueue_many(shop.export_orders.bind(month) for month in range(1, 13))
    shop.app.enqueue_many(shop.transcode.bind(f"advert-{n}.mov", 1500) for n in range(5))
    shop.onboard.using(tenant="acme", key="seller:ada").enqueue("ada")


def _enqueue_for_second(second: int) -> None:
    tenant, order = random.choice(TENANTS), 10_000 + second
    emails = round(random.uniform(0.5, 1.5) * (3 + 2 * math.sin(second / 90))) + 25 * (second % 150 == 20)
    for _ in range(emails):
        template = random.choice(["receipt", "reminder", "newsletter"])
        send = shop.send_email.using(tenant=random.choice(TENANTS), labels=[template])
        send.enqueue(f"customer{random.randrange(9000)}@example.com", template)
    host = "legacy" if second % 25 == 0 else "hooks"
    shop.deliver.using(tenant=tenant).enqueue(f"https://{host}.example.com/{tenant}", "order.paid")
    if second % 2 == 0:
        shop.charge.using(tenant=tenant, key=f"order:{order}").enqueue(
            order, random.randrange(500, 20_000), shop.GOOD_CARD
        )
    if second % 8 == 0:
        shop.app.start(shop.fulfilment(order, random.sample(ITEMS, 4), shop.GOOD_CARD), tenant=tenant)
    if second % 12 == 0:
        shop.transcode.using(tenant=tenant).enqueue(f"review-{second}.mov", random.randrange(10, 30) * 100)
    if second % 30 == 0:
        shop.send_email.using(tenant=tenant, delay=600).enqueue(f"customer{order}@example.com", "survey")


def _generate_traffic(stopping: threading.Event) -> None:
    for second in itertools.count():
        with suppress_and_log("enqueueing the demo's jobs"):
            _enqueue_for_second(second)
        if stopping.wait(1):
            return
