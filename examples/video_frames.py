"""One process makes video frames, two turn them grey, and this one selects on those and a timer.

Every frame is drawn straight into shared memory, so none is copied on its way. It needs Linux.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from chankit import Closed, Group, ProcessChannel, Received, select, tick

HEIGHT, WIDTH, SIDE, SPEED = 720, 1280, 40, 4
ORANGE = 255, 128, 0

Image = NDArray[np.uint8]
Frame = tuple[int, Image]  # its number, and its pixels


def film(count: int, frames: ProcessChannel[Frame]) -> None:
    """An orange square crosses a black screen."""
    with frames:
        for number in range(count):
            image = frames.empty((HEIGHT, WIDTH, 3), "uint8")
            left = number * SPEED % (WIDTH - SIDE)
            image[...] = 0
            image[:SIDE, left : left + SIDE] = ORANGE
            frames.send((number, image))


def turn_grey(frames: ProcessChannel[Frame], results: ProcessChannel[Frame]) -> None:
    with results:
        for number, image in frames:
            red, green, blue = (image[..., colour].astype("uint16") for colour in range(3))
            grey = results.empty((HEIGHT, WIDTH), "uint8")
            grey[...] = (77 * red + 150 * green + 29 * blue) >> 8
            results.send((number, grey))


def play(
    count: int,
    show: Callable[[int, Image], object],
    report: Callable[[], object],
    every: float = 0.25,
) -> None:
    """Call `show` with each grey frame as it comes, and `report` once in `every` seconds."""
    frames = ProcessChannel[Frame](4)
    results = {name: ProcessChannel[Frame](4) for name in ("first", "second")}
    timer = tick(every)
    with Group() as group:  # if a process fails or is killed, the others are stopped
        group.spawn(film, count, frames)
        for channel in results.values():
            group.spawn(turn_grey, frames, channel)
        while results:
            match select({**results, "timer": timer}):
                case Received("timer", _):
                    report()
                case Received(_, (number, grey)):
                    show(number, grey)
                case Closed(name, _):  # the group raises the error, if there is one
                    del results[name]


def main() -> None:
    lefts: dict[int, int] = {}

    def find_square(number: int, grey: Image) -> None:
        lefts[number] = int(grey[0].argmax())

    play(300, find_square, lambda: print(f"{len(lefts)} frames so far"))
    print(f"in {len(lefts)} frames, the square went from x = {lefts[0]} to x = {lefts[299]}")


if __name__ == "__main__":
    main()
