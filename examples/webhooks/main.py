"""Sends three events each to a busy endpoint, a failing one and a healthy one, and prints what each received.

python examples/webhooks/main.py
"""

import asyncio

import receivers
from tasks import app, deliver


async def main() -> None:
    with receivers.running() as mock:
        mock.answers = {"/busy": [200, 429], "/failing": [500], "/healthy": []}
        calls = [deliver.bind(mock.url + path, {"n": n}) for n in (1, 2, 3) for path in mock.answers]
        async with app.worker():
            for job in await app.aenqueue_many(calls):
                await job.aresult(timeout=60)
        start = min(requests[0].at for requests in mock.requests.values())
        for path in mock.answers:
            for request in mock.requests[path]:
                print(f"{path} event {request.event['n']}: {request.status} at {request.at - start:.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
