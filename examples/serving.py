"""What the example services add to FastAPI."""

import asyncio

from fastapi import HTTPException
from fastapi.responses import JSONResponse


async def unless_disconnected(request, call):
    """Await `call`, and cancel it if the client leaves: FastAPI would let the handler run on."""

    async def disconnect():
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work, watch = asyncio.create_task(call), asyncio.create_task(disconnect())
    try:
        done, _ = await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        watch.cancel()
    if work not in done:
        raise HTTPException(499, "the client disconnected")
    return work.result()


async def refuse(request, error):
    """Answer invalid input. FastAPI's own answer repeats it, and fails on NaN or broken text."""
    causes = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
    return JSONResponse({"detail": causes}, 422)


async def store_is_down(request, error):
    return JSONResponse({"detail": "the store is unavailable"}, 503, {"Retry-After": "1"})
