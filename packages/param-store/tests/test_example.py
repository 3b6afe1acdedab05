import runpy
from pathlib import Path


def test_the_recommender_learns(local):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "recommender.py"))
    assert example["train"](local, 300) > 0.85
    assert len(local.table("item")) == 500
