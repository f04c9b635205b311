"""Count words with a declared workflow: split a text, count each part in a job of its own, and add up.

python examples/map_reduce.py [FILE]
"""

import asyncio
import re
import sys
from collections import Counter
from pathlib import Path

import oarlock

app = oarlock.App()

LINES_PER_PART = 2
SAMPLE = """Row, row, row your boat
Gently down the stream
Merrily, merrily, merrily, merrily
Life is but a dream
"""


@app.task
def split(text: str) -> list[str]:
    lines = text.splitlines()
    return ["\n".join(lines[n : n + LINES_PER_PART]) for n in range(0, len(lines), LINES_PER_PART)]


@app.task(queue="counting")
def count(part: str) -> dict[str, int]:
    return Counter(re.findall(r"\w+", part.lower()))


@app.task
def commonest(top: int) -> list[tuple[str, int]]:
    counts = oarlock.current().context["count"]["results"]
    return sum(map(Counter, counts), Counter[str]()).most_common(top)


def word_count(text: str) -> oarlock.Workflow:
    flow = oarlock.Workflow("word count", timeout=300)
    parts = flow.add("split", split.bind(text))
    counts = flow.map("count", count, over=parts)
    flow.add("commonest", commonest.bind(top=2), after=[counts])
    return flow


async def main(text: str) -> None:
    async with app.worker():
        job = await app.astart(word_count(text))
        results = await job.aresult(timeout=300)
    for word, times in results["commonest"]:
        print(f"{word}: {times}")
    print(await app.workflows.adiagram(job.id))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).read_text("utf-8") if sys.argv[1:] else SAMPLE))
