"""How start-up time and memory grow with the rows of a file, and memory with the steps of a run."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from jobs import Job, run_job
from material import receipts, write_rows
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny

ROWS = (100_000, 1_000_000)
FILES = ("data.jsonl", "second.jsonl", "third.jsonl")
STEPS = 2000
ALLOWED_DRIFT = 1.02


def write_conversations(folder: Path, count: int) -> None:
    """In three files. One row in eight has a picture."""
    pages = receipts(80, folder)

    def row(number: int) -> dict[str, object]:
        page, has_picture = pages[number // 8 % len(pages)], number % 8 == 0
        question = {"role": "user", "content": "<image>" * has_picture + f"What is on receipt {number}?"}
        answer = {"role": "assistant", "content": page["text"][: 20 + number % 97]}
        return {"messages": [question, answer], "images": [page["image"]] * has_picture}

    for number, name in enumerate(FILES):
        write_rows(folder / name, map(row, range(number, count, len(FILES))))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny(folder / "model")
        flags = ("--shuffle", "--micro-batch-size=4", *(f"--data-path={folder / name}" for name in FILES))
        job = Job("growth", "glm4v_moe", folder, flags, 4, 10, "cpu", "fp32", cache=folder / "cache")
        figures = []
        for count in ROWS:
            write_conversations(folder, count)
            result, again = run_job(job), run_job(job)
            figures.append((result.step_ends[0], result.peak_memory_gib))
            times = f"{result.step_ends[0]:.1f} s, and the second time after {again.step_ends[0]:.1f} s"
            print(f"{count:>9,} rows: step 1 ends after {times}; peak {result.peak_memory_gib:.2f} GiB")
        if any(large > small * ROWS[1] / ROWS[0] for small, large in zip(*figures, strict=True)):
            raise SystemExit("that is worse than linear")

        write_conversations(folder, 1000)
        resident = run_job(replace(job, steps=STEPS, flags=(*job.flags, "--save-interval=100"))).resident_gib
    quarters = [statistics.median(resident[start : start + STEPS // 4]) for start in range(0, STEPS, STEPS // 4)]
    print(f"GiB resident in each quarter of {STEPS} steps:", *(f"{value:.3f}" for value in quarters))
    if quarters[-1] > ALLOWED_DRIFT * quarters[1]:
        raise SystemExit("memory keeps growing")


if __name__ == "__main__":
    main()
