"""The examples run as their docstrings say."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def printed_by(project, example):
    process = project.start(python=[str(EXAMPLES / example)])
    assert process.wait() == 0, process.log
    return [line for line in process.log.splitlines() if "connection pooler" not in line]


def test_the_order_pipeline_ships_one_order_and_undoes_the_other(project):
    assert [
        line for line in printed_by(project, "order_pipeline.py") if line.startswith(("stock", "order"))
    ] == [
        "stock of oar: 2",
        "order 1: charged 9000",
        "order 1: shipped as ['1/1', '1/2']",
        "stock of oar: 0",
        "order 2: charged 9000",
        "order-2: refunded 9000",
        "stock of oar: 2",
        "order 2: Fail: the warehouse could not pack it",
    ]


def test_the_map_reduce_counts_words(project):
    assert printed_by(project, "map_reduce.py")[:3] == ["merrily: 4", "row: 3", "graph TD"]
