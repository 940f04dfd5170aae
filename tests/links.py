"""A TCP link on loopback that can be cut, silenced, delayed and throttled."""

import asyncio
import time
from contextlib import suppress

from fedcore.core.aio import first_of, stop


class Proxy:
    def __init__(self, target):
        self.target, self.port = target, None
        self.delay, self.bytes_per_second, self.is_cut = 0.0, None, False
        self.flowing = asyncio.Event()  # while it is clear, bytes are held and not lost, as TCP would hold them
        self.flowing.set()
        self.stall_at = None  # bytes on which to stop flowing
        self.connections, self.carried = 0, 0  # `carried` counts bytes, in both directions
        self.recorded = None  # if it is a list, each direction of each connection adds its bytes to it
        self._open = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await stop(*self._open)

    def cut(self):
        self.is_cut = True
        for connection in self._open:
            connection.cancel()

    def heal(self):
        self.delay, self.is_cut, self.stall_at = 0.0, False, None
        self.flowing.set()

    def _accept(self, reader, writer):
        self.connections += 1
        self._open.add(connection := asyncio.create_task(self._connect(reader, writer)))
        connection.add_done_callback(self._open.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _connect(self, reader, writer):
        with suppress(OSError):
            if not self.is_cut:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                try:
                    await first_of(self._carry(reader, far_writer), self._carry_back(far_reader, writer))
                finally:
                    far_writer.close()

    async def _carry_back(self, reader, writer):
        """A client that has hung up must not stop what it sent before from arriving."""
        with suppress(OSError):
            await self._carry(reader, writer)
        await asyncio.sleep(0.2)

    async def _carry(self, reader, writer):
        on_the_way, carried = asyncio.Queue(64), bytearray()
        if self.recorded is not None:
            self.recorded.append(carried)

        async def take():
            with suppress(OSError):
                while data := await reader.read(2**16):
                    self.carried += len(data)
                    if self.recorded is not None:
                        carried.extend(data)
                    if self.stall_at and self.stall_at in data:
                        self.flowing.clear()
                    await on_the_way.put((time.monotonic() + self.delay, data))
            await on_the_way.put((0, b""))
            await asyncio.Future()

        async def give():
            while True:
                due, data = await on_the_way.get()
                await self.flowing.wait()
                if not data:
                    return
                busy = len(data) / self.bytes_per_second if self.bytes_per_second else 0
                await asyncio.sleep(max(due - time.monotonic(), busy))
                writer.write(data)
                await writer.drain()

        await first_of(take(), give())
