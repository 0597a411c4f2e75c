"""A backend made of hashes: any wrong block, position or token changes what it answers."""

from tailrace.backends.interface import BackendInfo, Step, StepCost, StepResult, TokenScore
from tailrace.config import LlmArgs
from tailrace.engine.scheduler import Scheduler

VOCABULARY = 7
BLOCK = 4


def score_of(context):
    return TokenScore(float(hash(tuple(context)) % 10**6), 1, [], [])


def token_after(context):
    return hash(tuple(context)) % VOCABULARY


class Simulator:
    """The KV entry of a position is a hash of all the tokens up to it."""

    def __init__(self, *, blocks=1000, step_tokens=512, cost=None, slowdown=1, in_flight=1, **options):
        self.cost, self.slowdown = cost or StepCost(1e-6, 0, 0), slowdown
        info = BackendInfo(
            vocab_size=VOCABULARY,
            max_seq_len=blocks * BLOCK,
            max_num_tokens=step_tokens,
            block_size=BLOCK,
            block_count=blocks,
            block_bytes=1,
            cost=self.cost,
            summary="",
        )
        self.scheduler = Scheduler(info, LlmArgs.parse({"model": "simulated", **options}))
        self.step_tokens, self.cache, self.tokens, self.tables = (
            step_tokens,
            [None] * (blocks * BLOCK),
            {},
            {},
        )
        self.updates, self.steps, self.seconds = {}, [], []
        self.in_flight, self.results = in_flight, []

    def run(self):
        while self.scheduler.has_work:
            self.step()
            assert len(self.steps) < 20_000, "no progress"

    def step(self):
        while len(self.results) < self.in_flight:
            if not (step := self.scheduler.schedule()).slots:
                assert self.results and step == Step()
                break
            self.results.append(self.compute(step))
        for update in self.scheduler.complete(*self.results.pop(0)):
            self.updates.setdefault(update.id, []).append(update)

    def compute(self, step):
        assert 0 < sum(step.counts) <= self.step_tokens
        assert min(step.counts) > 0
        assert len(set(step.slots)) == len(step.slots)
        for admission in step.admissions:
            self.tokens[admission.slot], self.tables[admission.slot] = list(admission.tokens), []
        for slot, first, blocks in step.new_blocks:
            assert first == len(self.tables[slot])
            self.tables[slot] += blocks

        chunks = list(zip(step.slots, step.starts, step.counts, strict=True))
        rows = [(slot, position) for slot, start, count in chunks for position in range(start, start + count)]
        assert len({self.place(*row) for row in rows}) == len(rows)
        for slot, position in rows:
            self.cache[self.place(slot, position)] = self.entry(slot, position)
        for slot, start, count in chunks:
            for position in range(0, start + count, 1 + start // 50):
                assert self.cache[self.place(slot, position)] == self.entry(slot, position)

        result = StepResult([])
        for chunk, first, end in step.scored:
            slot, start, count = chunks[chunk]
            assert start < first < end <= start + count + 1
            result.prompt_scores.append([score_of(self.tokens[slot][: at + 1]) for at in range(first, end)])
        for slot, start, count in (chunks[chunk] for chunk in step.sampled):
            assert start + count == len(self.tokens[slot])
            result.tokens.append(token_after(self.tokens[slot]))
            self.tokens[slot].append(result.tokens[-1])

        self.steps.append(step)
        self.seconds.append(
            self.slowdown * sum(self.cost.per_token + at * self.cost.per_attended_position for _, at in rows)
        )
        return result, self.seconds[-1]

    def place(self, slot, position):
        return self.tables[slot][position // BLOCK] * BLOCK + position % BLOCK

    def entry(self, slot, position):
        return hash(tuple(self.tokens[slot][: position + 1]))
