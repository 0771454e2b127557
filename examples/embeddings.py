"""Semantic search: many callers share one MiniLM, and their sentences are batched as they arrive.

    python examples/embeddings.py "How do I fix a flat tyre?" [--passages FILE]

The first run downloads the model, 90 MB, from huggingface.co. It needs the `embeddings` extra.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import trio
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer, Truncation

import treadle as td

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
#: Texts share a batch only if their lengths are this close, so that little of it is padding.
LENGTH_STEP = 16

PASSAGES = [
    "Patch the inner tube, then pump the bicycle wheel up again.",
    "Knead the dough for ten minutes and let it rise overnight.",
    "The central bank raised interest rates by half a point.",
    "Jupiter has more than ninety known moons.",
    "Water the seedlings in the morning, before the sun is high.",
    "A mutex lets only one thread into a critical section.",
    "The striker scored twice in the second half.",
    "Drink fluids and rest until the fever goes down.",
]


def find_files(folder: Path | None = None) -> tuple[str, str]:
    """The model and its tokenizer, in `folder` or else in the hub's cache."""
    model, tokenizer = (
        str(folder / name) if folder else hf_hub_download(REPOSITORY, name)
        for name in ("onnx/model.onnx", "tokenizer.json")
    )
    return model, tokenizer


def load_tokenizer(path: str) -> CompiledTokenizer:
    return Tokenizer.from_file(path).compile()


def tokenize(tokenizer: CompiledTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, padding=None, truncation=Truncation(MOST_TOKENS)).ids


def pad(calls: list[tuple[list[int]]]) -> tuple[np.ndarray, np.ndarray]:
    """The texts' tokens, padded with zeros to the longest, and a mask of those that are real."""
    ids, mask = np.zeros((2, len(calls), max(len(tokens) for (tokens,) in calls)), np.int64)
    for row, (tokens,) in enumerate(calls):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    return ids, mask


def pool(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mean direction of each sentence's tokens."""
    total = (states * mask[..., None].astype(np.float32)).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def embedding_pipeline(model) -> td.Pipeline:
    @td.pipeline
    def embed(ids, mask):
        (states,) = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        return pool(states, mask)

    return embed


async def search(query: str, passages: list[str], folder: Path | None) -> None:
    async with td.open_scheduler() as s:
        model_path, tokenizer_path = await s.run(find_files, folder)
        model = await s.run(td.load_onnx, model_path)
        tokenizer = await s.run(load_tokenizer, tokenizer_path)
        embed = s.batched(
            embedding_pipeline(model), collate=pad, key=lambda tokens: len(tokens) // LENGTH_STEP
        )
        vectors = {}

        async def request(text: str) -> None:
            vectors[text] = await embed(tokenize(tokenizer, text))

        start = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for text in (query, *passages):
                nursery.start_soon(request, text)
        print(f"Embedded {1 + len(passages)} texts in {time.perf_counter() - start:.2f} s")

    scores = {passage: float(vectors[passage] @ vectors[query]) for passage in passages}
    for passage in sorted(scores, key=scores.get, reverse=True)[:5]:
        print(f"{scores[passage]:5.2f}  {passage}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Finds the passages closest to a query.")
    parser.add_argument("query", nargs="?", default="How do I fix a flat tyre?")
    parser.add_argument("--passages", type=Path, help="a text file with one passage a line")
    parser.add_argument("--model", type=Path, help="a folder with onnx/model.onnx, tokenizer.json")
    options = parser.parse_args()
    try:
        lines = options.passages.read_text().splitlines() if options.passages else PASSAGES
    except (OSError, UnicodeError) as error:
        parser.error(f"can't read the passages: {error}")
    trio.run(search, options.query, [line for line in lines if line.strip()], options.model)


if __name__ == "__main__":
    main()
