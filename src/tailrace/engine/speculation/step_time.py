"""How long a decode step takes for its number of rows, learnt from the steps themselves."""

# Reading the weights and computing the rows overlap, so a step takes a rounded maximum of the two.
SHARPNESS = 4
LEARNING_RATE = 0.2
# What is known of a row count fades by this much in each step, so one that was once slow is tried again.
FADING = 0.002
STAIR_RATE = 0.3


class StepTime:
    def __init__(self) -> None:
        self.reading = 0.0
        """In seconds. 0 until a step has been timed."""
        self._factor = 1.0
        self._steps = 0
        # Kernels take rows in tiles, so the true curve has stairs. By rows: its ratio to ours, and when.
        self._stairs: dict[int, tuple[float, int]] = {}

    def computing(self, price: float) -> float:
        """The seconds of rows that the pacer gives this price."""
        return self._factor * price

    def of(self, price: float, rows: int) -> float:
        return self._smooth(price) * self._stair(rows)

    def learn(self, price: float, rows: int, seconds: float) -> None:
        """Each part moves by its share of the time. One step that lost its processor cannot throw it far."""
        self.reading = self.reading or (seconds if self.computing(price) < seconds / 2 else seconds / 4)
        expected = self._smooth(price)
        error, share = min(max(seconds / expected, 0.25), 2), (self.reading / expected) ** SHARPNESS
        self.reading *= error ** (LEARNING_RATE * max(share, 0.05))
        self._factor *= error ** (LEARNING_RATE * (1 - share))
        self._steps += 1
        self._stairs[rows] = self._stair(rows) ** (1 - STAIR_RATE) * error**STAIR_RATE, self._steps

    def _smooth(self, price: float) -> float:
        return float((self.reading**SHARPNESS + self.computing(price) ** SHARPNESS) ** (1 / SHARPNESS))

    def _stair(self, rows: int) -> float:
        ratio, step = self._stairs.get(rows, (1, 0))
        return float(ratio ** (1 - FADING) ** (self._steps - step))
