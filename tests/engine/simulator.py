"""A backend made of hashes: any wrong block, position or token changes what it answers."""

from tailrace.backends.interface import BackendInfo, RecentPool, Step, StepCost, StepResult, TokenScore
from tailrace.config import LlmArgs
from tailrace.engine.beams import BeamScheduler
from tailrace.engine.speculation import SpeculatingScheduler

VOCABULARY = 7
BLOCK = 4


def score_of(context):
    return TokenScore(float(hash(tuple(context)) % 10**6), 1)


def token_after(context):
    return hash(tuple(context)) % VOCABULARY


def likeliest_after(context, count):
    ranked = sorted((hash((token, *context)) % 1000 / 300, token) for token in range(VOCABULARY))[:count]
    return TokenScore.of(-ranked[0][0], 1, [token for _, token in ranked], [-cost for cost, _ in ranked])


def recent_pool(window, spare, reusable=1000):
    """With the fewest blocks that sizing gives it, and `spare` more. A window of 0 is for states."""
    held = -(-(window - 1) // BLOCK) + 1 if window else 2
    return RecentPool(
        window=window, per_sequence=held, block_count=held + 1 + spare, block_bytes=0, reusable=reusable
    )


class Simulator:
    """The KV entry of a position is a hash of all the tokens up to it."""

    def __init__(
        self,
        *,
        blocks=1000,
        step_tokens=512,
        cost=None,
        slowdown=1,
        in_flight=1,
        recent=None,
        speculator=None,
        copies_blocks=True,
        **options,
    ):
        self.cost, self.slowdown = cost or StepCost(1e-6, 0, 0), slowdown
        info = BackendInfo(
            vocab_size=VOCABULARY,
            max_seq_len=blocks * BLOCK,
            max_num_tokens=step_tokens,
            block_size=BLOCK,
            block_count=blocks,
            block_bytes=1,
            recent=recent,
            copies_blocks=copies_blocks,
            cost=self.cost,
            summary="",
        )
        args = LlmArgs.parse({"model": "simulated", **options})
        self.info, self.args = info, args
        self.scheduler = (
            SpeculatingScheduler(info, args, speculator) if speculator else BeamScheduler(info, args)
        )
        self.step_tokens, self.cache, self.tokens, self.tables = (
            step_tokens,
            [None] * (blocks * BLOCK),
            {},
            {},
        )
        self.recent, self.recent_cache, self.recent_tables = recent, {}, {}
        self.updates, self.steps, self.seconds, self.alternatives = {}, [], [], {}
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

    def audit_shares(self):
        """The fair queue's running totals are what counting again gives."""
        scheduler, queue = self.scheduler, self.scheduler._queue
        running, waiting = scheduler._running.values(), scheduler._waiting.values()
        seated = [each.group for each in scheduler._seated()]
        for group in {*seated, *(each.group for each in waiting), *queue._groups.values()}:
            assert group.running == [each for each in running if each.group is group]
            assert set(group.waiting) == {each for each in waiting if each.group is group}
            assert group.slots == seated.count(group)
            assert group.blocks == sum(each.own_blocks for each in group.running)
            assert (group in queue._with_several) == (len(group.running) > 1)
        for order in queue._by_share, queue._by_tokens:
            assert order == sorted(order)
            assert {group for _, _, group in order} == {each.group for each in waiting}

    def compute(self, step):
        assert 0 < sum(step.counts) <= self.step_tokens
        assert min(step.counts) > 0
        assert len(set(step.slots)) == len(step.slots)
        for admission in step.admissions:
            self.tokens[admission.slot], self.tables[admission.slot] = list(admission.tokens), []
            self.alternatives[admission.slot] = admission.sampling.logprobs
        for source, target in step.copies:
            self.cache[target * BLOCK : (target + 1) * BLOCK] = self.cache[source * BLOCK :][:BLOCK]
        for source, target in step.recent_copies:
            self.recent_cache[target] = self.recent_cache.get(source)
            self.recent_cache |= {(target, at): self.recent_cache.get((source, at)) for at in range(BLOCK)}
        for slot, first, blocks in step.new_blocks:
            assert first == len(self.tables[slot])
            self.tables[slot] += blocks

        chunks = list(zip(step.slots, step.starts, step.counts, strict=True))
        for (slot, start, _), drafts in zip(chunks, step.drafts, strict=False):
            assert start + 1 == len(self.tokens[slot])
            self.tokens[slot] += drafts
        rows = [(slot, position) for slot, start, count in chunks for position in range(start, start + count)]
        assert len({self.place(*row) for row in rows}) == len(rows)
        for slot, position in rows:
            self.cache[self.place(slot, position)] = self.entry(slot, position)
        for slot, start, count in chunks:
            for position in range(0, start + count, 1 + start // 50):
                assert self.cache[self.place(slot, position)] == self.entry(slot, position)

        if self.recent:
            for admission in step.admissions:
                self.recent_tables[admission.slot] = {}
            for slot, first, blocks in step.new_recent_blocks:
                assert all(0 <= block < self.recent.block_count for block in blocks)
                self.recent_tables[slot].update(enumerate(blocks, first))
            self.use_windows(chunks, rows) if self.recent.window else self.use_states(chunks)

        result = StepResult([])
        for chunk, first, end in step.scored:
            slot, start, count = chunks[chunk]
            assert start < first < end <= start + count + 1
            result.prompt_scores.append([score_of(self.tokens[slot][: at + 1]) for at in range(first, end)])
        for slot, start, count in chunks if step.drafts else ():
            drawn = [token_after(self.tokens[slot][: start + 1 + row]) for row in range(count)]
            result.tokens += drawn
            wrong = (row for row, guess in enumerate(self.tokens[slot][start + 1 :]) if guess != drawn[row])
            self.tokens[slot][start + 1 :] = drawn[: next(wrong, count) + 1]
        for slot, start, count in () if step.drafts else (chunks[chunk] for chunk in step.sampled):
            assert start + count == len(self.tokens[slot])
            if count := self.alternatives[slot]:
                result.scores[len(result.tokens)] = likeliest_after(self.tokens[slot], count)
            result.tokens.append(token_after(self.tokens[slot]))
            self.tokens[slot].append(result.tokens[-1])

        self.steps.append(step)
        self.seconds.append(
            self.slowdown * sum(self.cost.per_token + at * self.cost.per_attended_position for _, at in rows)
        )
        return result, self.seconds[-1]

    def use_windows(self, chunks, rows):
        def place(slot, position):
            return self.recent_tables[slot][position // BLOCK], position % BLOCK

        self.recent_cache.update((place(*row), self.entry(*row)) for row in rows)
        for slot, start, count in chunks:
            for position in range(max(0, start + 1 - self.recent.window), start + count):
                assert self.recent_cache[place(slot, position)] == self.entry(slot, position)

    def use_states(self, chunks):
        """Chunks run side by side, so none may touch a block that another writes."""
        read, written = {}, {}
        for slot, start, count in chunks:
            table, end = self.recent_tables[slot], start + count
            if start:
                read[slot] = table[(start - 1) // BLOCK]
                assert self.recent_cache[read[slot]] == self.entry(slot, start - 1)
            for last in {end - 1, end // BLOCK * BLOCK - 1} & set(range(start, end)):
                assert table[last // BLOCK] not in written
                written[table[last // BLOCK]] = slot, last
        assert all(written.get(block, [slot])[0] == slot for slot, block in read.items())
        self.recent_cache.update((block, self.entry(*row)) for block, row in written.items())

    def place(self, slot, position):
        return self.tables[slot][position // BLOCK] * BLOCK + position % BLOCK

    def entry(self, slot, position):
        return hash(tuple(self.tokens[slot][: position + 1]))


class Guesser:
    """A speculator that always guesses, and is wrong about every fourth time."""

    def propose(self, sequences, price, most_rows):
        proposals = []
        for sequence in sequences:
            tokens = list(sequence.tokens)
            for _ in range(min(6, most_rows, sequence.last_computed - sequence.computed)):
                tokens.append(token_after(tokens) if hash((9, *tokens)) % 4 else 0)
            proposals.append(tokens[len(sequence.tokens) :])
            most_rows -= len(proposals[-1])
        return proposals

    learn = settle = forget = lambda *_: None
