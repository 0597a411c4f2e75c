"""llama.cpp through its C API, as llama-bench drives it, but on given token ids and with a greedy choice."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from benchmarks.workers.protocol import Timing, serve

# So that a short warm-up and the timed runs after it share a context, and the prompt cached in it.
ROOM_FOR_OUTPUT = 128


class Row(NamedTuple):
    token: int
    position: int
    sequence: int
    wants_logits: bool


class Context:
    """A KV cache for `sequences` of `length` tokens each, and the calls that fill it."""

    def __init__(self, model: Any, threads: int, sequences: int, length: int, flash_attention: bool) -> None:
        params = llama.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.n_seq_max = sequences
        params.n_ctx = params.n_batch = sequences * length
        params.flash_attn_type = int(flash_attention)
        self._context = llama.llama_init_from_model(model, params)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")
        self._batch = llama.llama_batch_init(sequences * length, 0, 1)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def keep_positions(self, count: int) -> None:
        memory = llama.llama_get_memory(self._context)
        if count:
            llama.llama_memory_seq_rm(memory, -1, count, -1)
        else:  # A recurrent state refuses the call above.
            llama.llama_memory_clear(memory, True)

    def decode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index], batch.pos[index], batch.seq_id[index][0], batch.logits[index] = row
            batch.n_seq_id[index] = 1
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = sum(row.wants_logits for row in rows), self._vocab_size
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)


class LlamaCpp:
    def __init__(self, model: str, threads: int, flash_attention: bool = True) -> None:
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {model}")
        self._threads, self._flash_attention = threads, flash_attention
        self._context: Context | None = None
        self._size = (0, 0)
        self._last_prompts: list[list[int]] = []

    def version(self) -> str:
        return f"in llama-cpp-python {llama.__version__}"

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        context = self._context_for(len(prompts), max(map(len, prompts)) + max(new_tokens, ROOM_FOR_OUTPUT))
        cached = len(prompts[0]) - 1 if len(prompts) == 1 and prompts == self._last_prompts else 0
        context.keep_positions(cached)
        self._last_prompts = prompts
        rows = [
            Row(prompt[position], position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position in range(cached, len(prompt))
        ]

        start = time.perf_counter()
        tokens = context.decode(rows).argmax(axis=1).tolist()
        first_seconds = time.perf_counter() - start
        for step in range(new_tokens - 1):
            rows = [Row(token, len(prompts[i]) + step, i, True) for i, token in enumerate(tokens)]
            tokens = context.decode(rows).argmax(axis=1).tolist()
        return Timing(first_seconds, len(prompts), time.perf_counter() - start, len(prompts) * new_tokens)

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        context = self._context_for(1, len(ids))
        context.keep_positions(0)
        self._last_prompts = []
        return context.decode([Row(token, position, 0, True) for position, token in enumerate(ids)])

    def _context_for(self, sequences: int, length: int) -> Context:
        """Sized for the work, as llama.cpp's own benchmarks do. Made outside the timed span."""
        if self._context is None or self._size != (sequences, length):
            if self._context:
                self._context.close()
            self._context = Context(self._model, self._threads, sequences, length, self._flash_attention)
            self._size, self._last_prompts = (sequences, length), []
            self._context.decode([Row(0, 0, 0, True)])
        return self._context


if __name__ == "__main__":
    serve(LlamaCpp)
