"""A sensor thread publishes frames to a recorder that must see all, and a display that wants the
latest. The display is a task, and the recorder another plain thread.
"""

import asyncio
import threading
import time

import numpy as np

import aioflow

FRAMES = 200


def sensor(frames):
    buffer = np.empty((48, 64), "uint8")  # a driver's buffer, filled again for each frame
    with frames.blocking.writer():
        for number in range(FRAMES):
            buffer[:] = number
            frames.blocking.publish(buffer)
            time.sleep(0.001)


def record(subscription):
    with subscription.blocking as frames:
        return [number for batch in frames.batches(16) for number in batch[:, 0, 0].tolist()]


async def display(subscription):
    shown = []
    async with subscription:
        async for frame in subscription:
            shown.append(int(frame[0, 0]))
            await asyncio.sleep(0.02)  # drawing is slow, and must not hold the sensor up
    return shown


async def main():
    frames = aioflow.Topic("uint8", (48, 64), thread_safe=True, name="frames")
    every, latest = frames.subscribe(32), frames.subscribe(1, overflow="drop_oldest")
    threading.Thread(target=sensor, args=[frames], daemon=True).start()
    recorded, shown = await asyncio.gather(asyncio.to_thread(record, every), display(latest))
    print(f"recorded {len(recorded)} of {FRAMES} frames, in order: {recorded == sorted(recorded)}")
    print(f"the last one shown was frame {shown[-1]}")
    print(f"shown and skipped: {len(shown)} and {latest.statistics_nowait().dropped}")


if __name__ == "__main__":
    asyncio.run(main())
