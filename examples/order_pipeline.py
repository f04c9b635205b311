"""An order as one durable task: reserve, charge, wait for the warehouse, and undo it all if that says no.

    python examples/order_pipeline.py

The shop is a dictionary here. In a real one each step would call a service, or write with `tx=`.
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import oarlock

app = oarlock.App()
stock = {"oar": 4}


@dataclass
class Payment:
    reference: str
    cents: int


def adjust_stock(item: str, change: int) -> None:
    stock[item] += change
    print(f"stock of {item}: {stock[item]}")


def charge(order: int, cents: int) -> Payment:
    # A step runs at least once, so give the payment provider a reference that it can deduplicate by.
    print(f"order {order}: charged {cents}")
    return Payment(f"order-{order}", cents)


def refund(payment: Payment) -> None:
    print(f"{payment.reference}: refunded {payment.cents}")


@app.task(queue="shipping")
def print_label(order: int, parcel: int) -> str:
    return f"{order}/{parcel}"


@app.task
def fulfil(order: int, item: str, count: int) -> list[str]:
    job = oarlock.current()
    job.step("reserve", adjust_stock, item, -count)
    payment = job.step("charge", charge, order, 4500 * count)
    try:
        parcels = job.wait_for("packed", timeout=timedelta(days=2))
    except TimeoutError:
        parcels = 0
    if not parcels:
        job.step("refund", refund, payment)
        job.step("release", adjust_stock, item, count)
        raise oarlock.Fail("the warehouse could not pack it")
    return job.gather([job.spawn(f"label-{n}", print_label.bind(order, n + 1)) for n in range(parcels)])


async def main() -> None:
    async with app.worker():
        for order, parcels in ((1, 2), (2, 0)):
            job = await fulfil.aenqueue(order, "oar", 2)
            await app.asignal(job.id, "packed", parcels)
            try:
                print(f"order {order}: shipped as {await job.aresult(timeout=60)}")
            except oarlock.JobFailed as failure:
                print(f"order {order}: {failure.error}")


if __name__ == "__main__":
    asyncio.run(main())
