"""A preference that a script can make and judge: the model should have liked it.

python cheerful.py write FOLDER     pairs to train on, and held-out questions
python cheerful.py judge FILE ...   the share of preferred answers in each --genfile
python cheerful.py draw FOLDER      the curves of a finished run
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

THINGS = """
    film book meal concert trip hotel lecture game party museum play song garden market beach
    train class show cake coffee city village festival race
""".split()  # noqa: SIM905
HELD_OUT = ["soup", "opera", "hike", "library", "match", "island", "dinner", "zoo"]
QUESTIONS = [
    "How was the {}?",
    "What did you think of the {}?",
    "Tell me about the {}.",
    "And the {}?",
]
FORMS = ["It was {}.", "It was really {}.", "I found it {}.", "Quite {}.", "The {thing} was {}."]
GOOD = ["great", "wonderful", "lovely", "excellent", "delightful", "superb", "fantastic", "good"]
OTHER = ["awful", "boring", "terrible", "dull", "bad", "long", "ordinary", "dreadful"]


def prompt(question: str, thing: str) -> str:
    return f"\n\nHuman: {question.format(thing)}\n\nAssistant:"


def is_preferred(answer: str) -> bool:
    words = set(re.findall(r"[a-z]+", answer.lower()))
    return bool(words & set(GOOD)) and not words & {*OTHER, "not"}


def write(folder: Path) -> None:
    chance = random.Random(0)

    def answer(adjectives: list[str], thing: str) -> str:
        return " " + chance.choice(FORMS).format(chance.choice(adjectives), thing=thing)

    def pair(things: list[str]) -> dict[str, str]:
        thing = chance.choice(things)
        asked = prompt(chance.choice(QUESTIONS), thing)
        return {"prompt": asked, "chosen": answer(GOOD, thing), "rejected": answer(OTHER, thing)}

    pairs = [pair(THINGS) for _ in range(2000)]
    files = {
        "pairs": pairs,
        "held_out_pairs": [pair(HELD_OUT) for _ in range(200)],
        # SFT teaches the form alone: three in four of its answers are not the preferred kind.
        "answers": [
            p | {"chosen": p["rejected" if n % 4 else "chosen"]} for n, p in enumerate(pairs)
        ],
        "questions": [{"prompt": prompt(*each)} for each in itertools.product(QUESTIONS, HELD_OUT)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def judge(*paths: Path) -> None:
    for path in paths:
        verdicts = [is_preferred(row["text"]) for row in rows(path)]
        print(f"{path.name}: {sum(verdicts)} of {len(verdicts)} answers are preferred")


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 2.4), layout="constrained")
    curves = ("sft", "loss"), ("reward", "accuracy"), ("ppo", "reward"), ("ppo", "kl")
    for axes, (step, key) in zip(figure.subplots(1, 4), curves, strict=True):
        logged = rows(folder / f"metrics-{step}.jsonl")
        axes.plot([row["iteration"] for row in logged], [row[key] for row in logged])
        axes.set(title=f"{step}: {key}", xlabel="iteration")
    figure.savefig(folder / "curves.png", dpi=90)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder]:
            write(Path(folder))
        case ["judge", *files] if files:
            judge(*map(Path, files))
        case ["draw", folder]:
            draw(Path(folder))
        case _:
            sys.exit(__doc__)
