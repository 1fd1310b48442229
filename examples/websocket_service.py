"""A FastAPI service that receives JPEG or PNG images on a websocket, and replies with boxes around bright areas.

    uvicorn websocket_service:app

If you run it as a script, it serves one built-in client and exits. It needs fastapi, uvicorn and websockets.
"""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, WebSocket
from websockets.asyncio.client import connect

import aclflow
from aclflow import nodes as n

gray = n.convert(n.decode(n.input("picture")), "gray")
graph = aclflow.Graph(boxes=n.blobs(n.threshold(gray, 128)))


@asynccontextmanager
async def lifespan(app):
    async with graph.run() as run:  # One run serves all connections, and processes several frames at once.
        yield {"run": run}


app = FastAPI(lifespan=lifespan)


@app.websocket("/boxes")
async def find_boxes(client: WebSocket):
    await client.accept()
    async for picture in client.iter_bytes():
        try:
            frame = await client.state.run.submit(picture=picture)
        except aclflow.Error:  # A failure affects only this call.
            await client.send_json({"error": "that is no picture"})
        else:
            await client.send_json({"boxes": frame["boxes"][["x", "y", "width", "height"]].tolist()})


def white_square(left):
    import av
    import numpy as np

    pixels = np.zeros((120, 160), np.uint8)
    pixels[40:60, left : left + 20] = 255
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 160, 120, "gray"
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(pixels, "gray"))[0])


async def demonstrate():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        address = f"ws://127.0.0.1:{listener.getsockname()[1]}/boxes"
        async with connect(address, proxy=None, open_timeout=60) as service:
            for picture in (white_square(10), b"not a picture", white_square(90)):
                await service.send(picture)
                print(await service.recv())
        server.should_exit = True
        await serving


if __name__ == "__main__":
    asyncio.run(demonstrate())
