"""Usage: driver.py RAY_ADDRESS OUT LENGTH SHARDS GO

Records, and prints what that cost it. No episode begins until the file GO exists.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import time
from pathlib import Path

import ray

import rlrec
from rlrec.stores import s3, zarr  # noqa: F401 (so that importing them is not counted)

address, out, length, shards, go = sys.argv[1:]
from_s3, read = [], s3.S3Place.read


def counted_read(*arguments):
    from_s3.append(len(content := read(*arguments)))
    return content


def held_back():
    while not os.path.exists(go):
        time.sleep(0.1)


def tcp_bytes():
    """Sent and received on the open connections, as the kernel counts them."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, 1) as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))
    return total


s3.S3Place.read = counted_read
ray.init(address)
s3.S3Place(out).exists()
before = tcp_bytes(), time.process_time()
env = f"{Path(__file__).parents[1]}/support/envs.py:Walk"
dataset = rlrec.collect(
    env,
    out,
    episodes=48,
    env_args={"length": int(length)},
    shards=int(shards),
    ray=address,
    reset_options_from=held_back,
)
traffic, seconds = tcp_bytes() + sum(from_s3) - before[0], time.process_time() - before[1]
print(json.dumps({"steps": dataset.steps, "bytes": traffic, "seconds": seconds}))
