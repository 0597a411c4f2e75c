"""How long a decode step takes for its number of rows, learnt from the steps themselves."""

# Reading the weights and computing the rows overlap, so a step takes a rounded maximum of the two.
SHARPNESS = 4
LEARNING_RATE = 0.2


class StepTime:
    def __init__(self) -> None:
        self.reading = 0.0
        """In seconds. 0 until a step has been timed."""
        self._factor = 1.0

    def computing(self, price: float) -> float:
        """The seconds of rows that the pacer gives this price."""
        return self._factor * price

    def of(self, price: float) -> float:
        return float((self.reading**SHARPNESS + self.computing(price) ** SHARPNESS) ** (1 / SHARPNESS))

    def learn(self, price: float, seconds: float) -> None:
        """Each part moves by its share of the time. One step that lost its processor cannot throw it far."""
        self.reading = self.reading or (seconds if self.computing(price) < seconds / 2 else seconds / 4)
        expected = self.of(price)
        error, share = min(max(seconds / expected, 0.25), 2), (self.reading / expected) ** SHARPNESS
        self.reading *= error ** (LEARNING_RATE * max(share, 0.05))
        self._factor *= error ** (LEARNING_RATE * (1 - share))
