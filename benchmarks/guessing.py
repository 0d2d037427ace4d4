"""Measure how much guessing ahead speeds up a reply on the CPU, for tasks that copy much of the prompt and little.

python -m benchmarks.guessing MODEL
"""

import asyncio
import statistics
import sys

from benchmarks import STORY, case
from engine.service import Service

ROUNDS, OUTPUT_TOKENS = 5, 128
_LETTER = (
    "Dear customer, thank you for your leter of 3 March. We have recieved the two boxes of samples, and our "
    "laboratory will begin testing them on Monday. The first results should be ready within ten working days. If any "
    "sample was damaged in transit, we will tell you at once and ask for a replacment. Please send the signed order "
    "form to our office in Leeds before the end of the month, so that we can prepare the invoice."
)
_CODE = (
    "def summarize(rows):\n    total = 0\n    count = 0\n    for row in rows:\n        if row.price is None:\n"
    "            continue\n        total += row.price * row.quantity\n        count += row.quantity\n"
    "    if count == 0:\n        return None\n    return {'total': total, 'mean': total / count}\n"
)
TASKS = {
    "spelling": f"Correct the spelling mistakes, and write out the whole corrected text:\n\n{_LETTER}",
    "renaming": f"Rename the variable total to revenue. Show the whole function.\n\n```python\n{_CODE}```",
    "tense": (
        "Rewrite this text in the past tense:\n\nThe committee meets every second Tuesday in the old library. It "
        "reviews the applications that arrive during the month, and the secretary writes to each applicant within a "
        "week. Members who cannot attend send their comments by email, and the chair reads them aloud before the vote."
    ),
    "docstring": f"Add a docstring to this function, and show it whole.\n\n```python\n{_CODE}```",
    "story": STORY,
}


async def main(name: str) -> None:
    async with Service() as service:
        for task, prompt in TASKS.items():
            ratios = []
            for _ in range(ROUNDS):
                plain, guessed = [
                    await service.ask(case(name, prompt, max_tokens=OUTPUT_TOKENS, temperature=0, guess_ahead=is_on))
                    for is_on in (False, True)
                ]
                assert plain.tokens_per_second and guessed.tokens_per_second, plain.error or guessed.error
                ratios.append(guessed.tokens_per_second / plain.tokens_per_second)
            same = "the same" if plain.text == guessed.text else "another"
            print(f"{task}: {statistics.median(ratios):.2f} times as fast, with {same} reply", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
