from engine.lab.shrink import Shrinker
from tests.support import case


async def test_a_second_shrink_into_the_same_folder_keeps_the_first_ones_script(job, tiny, tmp_path):
    first = await Shrinker(job).run(case(tiny, "Hi", top_k=1_000_000, seed=0), tmp_path / "first.json")
    script = first.script.read_bytes()

    second = await Shrinker(job).run(case(tiny, "Hi", top_k=2_000_000, seed=0), tmp_path / "second.json")

    assert (first.script.name, first.script.read_bytes()) == ("repro.py", script)
    assert second.script.name == "repro-2.py" and "2000000" in second.script.read_text(encoding="utf-8")
