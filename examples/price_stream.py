"""A Starlette service that streams prices to every client, as server-sent events.

Read /events with `curl -N`, or ask /prices/S7 for one price. Ctrl-C or SIGTERM stops it.
"""

import asyncio
import json
import random
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import NamedTuple

from chankit import (
    Broadcast,
    ChannelClosed,
    Group,
    SlowSubscriber,
    deadline,
    now,
    select,
    shielded,
    signals,
    sleep,
)

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response, StreamingResponse
    from starlette.routing import Route
    from starlette.types import Message, Send
except ModuleNotFoundError as error:
    error.add_note("It comes with chankit[examples]. In a clone: pip install '.[examples]'")
    raise

RATE = 50
BACKLOG = 5 * RATE  # how many updates a client may fall behind
PATIENCE_SECONDS = 1

Prices = dict[str, int]
HangUp = Callable[[Request], None]


class Update(NamedTuple):
    prices: Prices
    event: bytes  # encoded once, for all the clients


def market() -> Iterator[Prices]:
    """A hundred prices that wander, `RATE` times a second."""
    prices, due = {f"S{number}": 10_000 for number in range(100)}, now()
    while True:
        sleep(max(0, due - now()))
        prices = {symbol: price + random.randint(-5, 5) for symbol, price in prices.items()}
        due += 1 / RATE
        yield prices


def publish(source: Iterable[Prices], updates: Broadcast[Update]) -> None:
    with updates:  # however this ends, every subscriber hears of it
        for number, prices in enumerate(source):
            updates.send(Update(prices, f"id: {number}\ndata: {json.dumps(prices)}\n\n".encode()))


async def events(updates: Broadcast[Update]) -> AsyncIterator[bytes]:
    """One client's stream. Its last event says why it ends."""
    with updates.subscribe(BACKLOG, overflow="disconnect") as feed:
        try:
            while True:
                yield b"".join(update.event for update in await feed.arecv_many(BACKLOG))
        except ChannelClosed as closed:
            if closed.error is None:
                yield b"event: goodbye\ndata: the server is stopping\n\n"
            elif isinstance(closed.error, SlowSubscriber):
                yield b"event: error\ndata: you fell too far behind\n\n"
            else:
                yield b"event: error\ndata: the publisher failed\n\n"


class EventStream(StreamingResponse):
    """It hangs up on a client that takes nothing, whose write would otherwise wait for ever."""

    media_type = "text/event-stream"

    def __init__(self, content: AsyncIterator[bytes], hang_up: Callable[[], None]) -> None:
        super().__init__(content, headers={"Cache-Control": "no-store"})
        self.hang_up = hang_up

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with deadline(PATIENCE_SECONDS):
                await send(message)

        try:
            async with aclosing(self.body_iterator):
                await super().stream_response(send_in_time)
        except TimeoutError:
            self.hang_up()
            await asyncio.sleep(0)  # so that uvicorn learns of it before the response returns


def application(updates: Broadcast[Update], hang_up: HangUp) -> Starlette:
    async def stream(request: Request) -> Response:
        return EventStream(events(updates), lambda: hang_up(request))

    async def price(request: Request) -> Response:
        try:
            with deadline(PATIENCE_SECONDS), updates.subscribe(1, "drop_oldest") as feed:
                prices = (await feed.arecv()).prices  # at once, unless there is none to replay
                if (symbol := request.path_params["symbol"]) not in prices:
                    raise HTTPException(404)  # a group would wrap this, and make it a 500
                return JSONResponse(prices[symbol])
        except (TimeoutError, ChannelClosed):
            raise HTTPException(503) from None

    return Starlette(routes=[Route("/events", stream), Route("/prices/{symbol}", price)])


def serve(listener: socket.socket, source: Iterable[Prices]) -> None:
    """Serve until a signal comes, or the publisher or the web server ends."""

    def hang_up(request: Request) -> None:
        # ASGI can only close a connection, and that waits until the client has read everything.
        for connection in list(server.server_state.connections):
            if connection.client == request.client:
                connection.transport.abort()

    def run_web_server() -> None:
        with shielded():  # its handlers must outlast the cancellation, to say goodbye
            server.run([listener])  # off the main thread, uvicorn leaves the signals to us

    updates = Broadcast[Update](replay=1, name="updates")
    app = application(updates, hang_up)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=PATIENCE_SECONDS)
    )
    with signals(signal.SIGINT, signal.SIGTERM) as stop, Group(cancel_on_exit=True) as group:
        try:
            select(stop, group.go(publish, source, updates), group.go(run_web_server))
        finally:
            server.should_exit = True


def main(source: Iterable[Prices]) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        # Or else the system would buffer megabytes for each client that stops reading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_384)
        print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        serve(listener, source)
    print("stopped")


if __name__ == "__main__":
    main(market())
