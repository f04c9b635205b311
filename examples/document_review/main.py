"""Takes two documents through the task in `tasks.py`. The editor approves the first and rejects the second.

python examples/document_review/main.py
"""

import asyncio
import os

import services
from tasks import app, review

import oarlock


async def edit(document: str, *, approve: bool) -> None:
    job = await review.aenqueue(document)
    await app.asignal(job.id, "approved", approve)  # it is kept until the task asks for it
    async for value in job.astream(timeout=60):
        print(f"\n{value['model']} model:" if isinstance(value, dict) else f" {value}", end="", flush=True)
    try:
        print(f"\nPublished: {await job.aresult()}")
    except oarlock.JobFailed as failure:
        print(f"\nNot published: {failure.error}")
        if undo_id := (await job.ainfo()).undo_id:
            await app.jobs.handle(undo_id).aresult(timeout=60)


async def main() -> None:
    with services.running() as mock:
        os.environ["SERVICES_URL"] = mock.url
        async with app.worker():
            await edit("Oars rest in oarlocks, which hold them to the boat.", approve=True)
            await edit("Boats need no oars at all.", approve=False)
        print("Effects:", ", ".join(f"{path[1:]} {reference}" for path, reference in mock.effects))


if __name__ == "__main__":
    asyncio.run(main())
