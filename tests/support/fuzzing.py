"""Seeded changes to good input. Each must give a result or one clear error, within limits."""

import io
import random
import time
import warnings
import zipfile

import rlrec

MOST_SECONDS = 10
MOST_NEW_BYTES = 1 << 30
_AWKWARD = [b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"9" * 20, b"-1", b"[" * 99, b"nan", b'"']


def changed(content, rng):
    """With a few bytes replaced, removed, repeated or inserted."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(len(content) + 1), rng.choice([1, 1, 2, 8, 40])
        awkward = rng.choice(_AWKWARD)
        content[at : at + size] = rng.choice(
            [
                rng.randbytes(size),
                bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + size]),
                awkward[:size],
                awkward,
                b"",
                content[at : at + size] * 2,
            ]
        )
    return bytes(content)


def with_a_member_changed(content, rng):
    """A zip's checksums would catch any change to its bytes, so this makes a sound one."""
    if not content.startswith(b"PK"):
        return changed(content, rng)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            member = old.read(name)
            if name == chosen:
                member = with_a_member_changed(member, rng)
            new.writestr(name, member)
    return result.getvalue()


def fuzz(attempt, count):
    """`attempt` takes a generator. Some attempts must be refused, or they reach nothing."""
    import resource  # which Windows lacks

    limits, refused = resource.getrlimit(resource.RLIMIT_AS), 0
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MOST_NEW_BYTES, limits[1]))
    try:
        for seed in range(count):
            started = time.process_time()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    attempt(random.Random(seed))
            except rlrec.RlrecError as error:
                refused += 1
                assert 10 < len(str(error)) < 5000, seed
            except BaseException as error:
                error.add_note(f"The seed was {seed}.")
                raise
            assert time.process_time() - started < MOST_SECONDS, seed
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert refused
