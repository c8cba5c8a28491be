"""A web server on the loopback address that answers each GET after a delay.

Usage: slow_server.py FOLDER SECONDS. It prints its port, serves the files of FOLDER by their quoted paths, and ends
when its standard input does.
"""

import asyncio
import contextlib
import functools
import sys
from pathlib import Path
from urllib.parse import unquote


async def serve(folder: Path, delay: float) -> None:
    files = {f"/{path.relative_to(folder).as_posix()}": path for path in folder.rglob("*")}

    @functools.cache
    def response(target: bytes) -> bytes:
        content = files[unquote(target)].read_bytes()
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, asyncio.CancelledError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(delay)
                writer.write(response(request.split()[1]))

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
