"""A server or client on the websockets library: websocket_peer.py serve PORT, or call URL AUTHORITY."""

import asyncio
import os
import ssl
import sys

import websockets


async def serve(port):
    async def greet_and_echo(socket):
        await socket.send("hello")
        async for message in socket:
            await socket.send(message)

    async with websockets.serve(greet_and_echo, "127.0.0.1", int(port), subprotocols=["chat"], max_size=None):
        await asyncio.sleep(300)


async def call(url, authority):
    context = ssl.create_default_context(cadata=authority) if url.startswith("wss") else None
    async with websockets.connect(url, ssl=context, subprotocols=["chat"], max_size=None) as socket:
        print(socket.subprotocol, [extension.name for extension in socket.extensions], await socket.recv())
        for message in ["text", os.urandom(4 << 20)]:
            await socket.send(message)
            print(await socket.recv() == message)
        await (await socket.ping())
        await socket.close(4000)
        print(socket.close_code)


asyncio.run({"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:]))
