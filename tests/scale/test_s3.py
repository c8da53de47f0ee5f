import contextlib
import http.client
import http.server
import json
import os
import threading
import time

import botocore.loaders
import numpy as np
import pytest
import s3fs
import zarr

import rlrec
from rlrec.datasets.journal import journal
from rlrec.stores import s3, s3_lease
from tests.support import plain
from tests.support.envs import Chatty, Frames, Walk
from tests.support.samples import first
from tests.support.shell import ENVS, ROOT, committed, run, run_json, start, wait_until


def test_every_command(bucket, files, tmp_path):
    options = {"steps": 700, "policy": ROOT / "examples/ppo-cartpole.zip", "stochastic": True}
    local = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
    remote = rlrec.collect("CartPole-v1", f"{bucket}/a.zarr", **options)
    assert remote.digest == local.digest == run_json("inspect", remote.path)["digest"]
    plainly = zarr.open_group(remote.path, mode="r")["observations"][:]
    np.testing.assert_array_equal(plainly, plain.read(local.path)["observations"])
    run("verify", remote.path, "--replay")
    rest = rlrec.select(remote.path, f"{bucket}/b.zarr", episodes="1:")
    assert rlrec.concat([local[:1], rest.path], f"{bucket}/c.zarr").digest == local.digest
    rlrec.pad(remote.path, f"{bucket}/d.zarr")
    assert run_json("inspect", f"{bucket}/d.zarr")["steps"] == 700
    rlrec.export(remote.path, tmp_path / "d4rl.h5", format="d4rl")
    assert rlrec.import_dataset(tmp_path / "d4rl.h5", f"{bucket}/e.zarr").steps == 700
    assert [key[-6:] for key in files.ls(bucket)] == [f"{name}.zarr" for name in "abcde"]


def test_a_kill_a_second_writer_and_a_resume(bucket, tmp_path):
    out = f"{bucket}/runs/a.zarr"
    arguments = "collect", f"{ENVS}:Chatty", "--env-arg", "pause=0.001", "-o", out, "--resume"
    with start(*arguments, "--episodes", 10**6) as job:
        try:
            wait_until(lambda: committed(out))
            with pytest.raises(rlrec.RlrecError, match="Another process"):
                rlrec.collect(Walk, out, episodes=1, overwrite=True)
        finally:
            job.kill()
    assert not rlrec.open(out).complete
    episodes = committed(out) + 30
    unbroken = rlrec.collect(Chatty, tmp_path / "b.h5", episodes=episodes)
    assert run_json(*arguments, "--episodes", episodes, "--workers", 2)["digest"] == unbroken.digest
    run("verify", out)


def test_the_lease_of_a_dead_machine_runs_out(bucket, files, monkeypatch):
    monkeypatch.setattr(s3_lease, "LEASE_SECONDS", 1.0)
    files.pipe(f"{bucket}/a.zarr.partial/rlrec.lock", b'{"host": "gone", "process": 1}')
    assert len(rlrec.collect(Walk, f"{bucket}/a.zarr", episodes=2)) == 2


def test_an_overwrite_that_stops_while_copying_loses_nothing(bucket, files, monkeypatch, tmp_path):
    out = f"{bucket}/a.zarr"
    rlrec.collect(Chatty, out, episodes=2)
    with pytest.raises(rlrec.RlrecError, match="exists"):
        rlrec.collect(Walk, out, episodes=3)
    copy = s3fs.S3FileSystem._cp_file

    async def failing(self, source, target, **options):
        if source.endswith("rewards/c/0"):
            raise OSError("the network is down")
        return await copy(self, source, target, **options)

    with monkeypatch.context() as patch, pytest.raises(rlrec.RlrecError, match="network is down"):
        patch.setattr(s3fs.S3FileSystem, "_cp_file", failing)
        s3fs.S3FileSystem.clear_instance_cache()
        rlrec.collect(Walk, out, episodes=3, overwrite=True)
    s3fs.S3FileSystem.clear_instance_cache()
    assert not files.exists(f"{out}/zarr.json")
    expected = rlrec.collect(Walk, tmp_path / "b.h5", episodes=3).digest
    assert (rlrec.open(out)[:].digest, rlrec.open(out).complete) == (expected, False)
    assert rlrec.collect(Walk, out, episodes=3, resume=True)[:].digest == expected
    assert not files.exists(f"{out}/infos")


def test_what_is_refused(bucket, files):
    files.pipe(f"{bucket}/theirs.zarr/notes.txt", b"keep")
    for out, message in (
        (f"{bucket}/theirs.zarr", "rlrec did not write"),
        (f"{bucket}/a.h5", "Only .zarr"),
        ("s3://no-such-bucket/a.zarr", "bucket .* does not exist"),
    ):
        with pytest.raises(rlrec.RlrecError, match=message):
            rlrec.collect(Walk, out, episodes=1, overwrite=True)
    assert files.cat(f"{bucket}/theirs.zarr/notes.txt") == b"keep"
    with pytest.raises(rlrec.RlrecError, match="no dataset"):
        rlrec.open(f"{bucket}/missing.zarr")


@pytest.mark.parametrize("moment", ["episodes", "steps written"])
def test_a_writer_that_has_lost_its_lease_writes_no_more(bucket, files, moment):
    out, theirs, before = f"{bucket}/a.zarr", b'{"host": "other", "process": 1}', {}

    def listing():
        return {key: each["ETag"] for key, each in files.find(bucket, detail=True).items()}

    def take_over(what, done, total):
        if what == moment and not before:
            files.pipe(f"{out}.partial/rlrec.lock", theirs)
            time.sleep(0.5)  # for a write that was already under way
            before.update(listing())

    with pytest.raises(rlrec.RlrecError, match="lost its hold") as raised:
        rlrec.collect(Walk, out, episodes=5, progress=take_over)
    assert listing() == before
    assert files.cat(f"{out}.partial/rlrec.lock") == theirs
    assert not hasattr(raised.value, "__notes__")


def test_a_renewal_whose_answer_is_lost_keeps_the_lease(bucket, files):
    lease = s3_lease.Lease(files, f"{bucket}/a.partial/rlrec.lock")
    assert lease.take()
    tag = lease._tag
    lease.renew()
    lease._tag = tag
    lease.renew()
    lease.release()
    assert files.find(bucket) == []


def test_merged_parts_are_followed_by_a_reader(bucket, files, monkeypatch, tmp_path):
    append, out, seen, listings = journal.Journal.append, f"{bucket}/a.zarr", [], []
    monkeypatch.setattr(journal, "MERGE_PARTS", 2)
    monkeypatch.setattr(journal.Journal, "append", lambda *e: (append(*e), e[0].commit()))

    def follow(what, done, total):
        if what == "episodes" and done > 40 * len(seen) and committed(out):
            seen.append(rlrec.open(out))
            listings.append({key for key in files.find(f"{out}.partial") if key.endswith(".part")})
            assert len(seen[0].column("rewards")) == seen[0].steps

    found = rlrec.collect(Walk, out, episodes=200, env_args={"pause": 0.002}, progress=follow)
    assert seen[0].steps < seen[-1].steps
    assert listings[0] - listings[-1], "no part that the first reader saw was merged away"
    assert found.digest == rlrec.collect(Walk, tmp_path / "b.h5", episodes=200).digest


def test_a_folder_and_a_glob_of_shards(bucket, tmp_path):
    single = rlrec.collect(Walk, tmp_path / "a.h5", episodes=12)
    made = rlrec.collect(Walk, f"{bucket}/data", episodes=12, shards=3, compression="gzip")
    assert made.digest == rlrec.open(f"{bucket}/d*/shard-*.zarr").digest == single.digest
    assert rlrec.verify(f"{bucket}/data/", digest=single.digest)["ok"]
    signed = rlrec.transform(
        f"{bucket}/data/shard-00001-of-00003.zarr", f"{bucket}/b.zarr", meta={"a": 1}
    )
    assert rlrec.verify(signed, digest=single[4:8].digest)["ok"] and signed.meta == {"a": 1}


def test_a_folder_of_shards_is_replaced_as_a_whole(bucket, files, tmp_path):
    out, options = f"{bucket}/data", {"episodes": 9, "shards": 3, "seed": 1}
    old = rlrec.collect(Walk, out, episodes=4, shards=2).digest

    def stop_in_the_last_shard(what, done, total):
        if done > 6:
            with pytest.raises(rlrec.RlrecError, match="Another process"):
                rlrec.collect(Walk, out, resume=True, **options)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlrec.collect(Walk, out, overwrite=True, progress=stop_in_the_last_shard, **options)
    assert rlrec.verify(out, digest=old)["ok"]
    expected = rlrec.collect(Walk, tmp_path / "a.h5", episodes=9, seed=1).digest
    assert rlrec.collect(Walk, out, resume=True, **options).digest == expected
    assert [key.rpartition("/")[2] for key in files.ls(out, refresh=True)] == [
        f"shard-0000{number}-of-00003.zarr" for number in range(3)
    ]


@pytest.fixture
def proxy(files, monkeypatch):
    """A proxy of the server. Each function in the list can change headers, or give the answer."""
    server, rules = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"), []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = next(filter(None, (rule(self) for rule in rules)), None)
            if isinstance(answer, float):
                time.sleep(answer)
                return
            if answer:
                status, content, headers = answer[0], answer[1].encode(), []
                headers.append(("Content-Length", len(content)))
            else:
                with contextlib.closing(http.client.HTTPConnection(server)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    real = connection.getresponse()
                    status, content, headers = real.status, real.read(), real.getheaders()
            self.send_response_only(status)
            for header in [*headers, ("Connection", "close")]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_GET = do_HEAD = do_PUT = do_DELETE = relay
        protocol_version = "HTTP/1.1"

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        s3fs.S3FileSystem.clear_instance_cache()
        yield rules
        listener.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def faulty(proxy):
    """What the next requests get in place of the server's answer."""
    answers = []
    proxy.append(lambda request: answers.pop() if answers else None)
    return answers


OUTAGE = 503, "<Error><Code>ServiceUnavailable</Code><Message>Please try again.</Message></Error>"
EXPIRED = 400, "<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"


@pytest.mark.parametrize("compression", ["zstd", "gzip"])
@pytest.mark.parametrize(("fault", "cause"), [(OUTAGE, "wait for"), (EXPIRED, "renew the AWS")])
def test_a_failed_read_is_retried_and_then_named(
    bucket, faulty, monkeypatch, compression, fault, cause
):
    made = rlrec.collect(Walk, f"{bucket}/a.zarr", episodes=3, compression=compression)
    dataset, other = rlrec.open(made.path), rlrec.open(made.path)
    for each in (dataset, other):
        each.column("rewards")
    faulty.append(fault)
    np.testing.assert_array_equal(dataset.column("actions"), made.column("actions"))
    assert not faulty
    monkeypatch.setattr(s3, "RETRY_SECONDS", 0)
    faulty += [fault] * 100
    with pytest.raises(rlrec.RlrecError, match=f"no fault of the data: {cause}") as raised:
        other.column("actions")
    assert not isinstance(raised.value, rlrec.DamagedError)


def test_a_missing_chunk_is_still_damage(bucket, files):
    made = rlrec.collect(Walk, f"{bucket}/a.zarr", episodes=3)
    files.rm_file(f"{made.path}/actions/c/0")
    with pytest.raises(rlrec.DamagedError, match="missing"):
        rlrec.open(made.path).column("actions")


def test_a_stalled_renewal_is_made_again_long_before_the_lease_runs_out(bucket, files, faulty):
    lock = s3.S3Place(f"{bucket}/a.partial/rlrec.lock")
    release = lock.lock()
    faulty.append(s3_lease.LEASE_SECONDS)
    wait_until(lambda: not faulty)
    tag = files.info(lock.path)["ETag"]
    wait_until(lambda: files.info(lock.path)["ETag"] != tag, s3_lease.LEASE_SECONDS / 2)
    release()


def test_a_botocore_without_conditional_writes_is_refused(bucket, tmp_path):
    """Its description of S3 is the real one, less the member that version 1.35.69 added."""
    model = botocore.loaders.Loader().load_service_model("s3", "service-2")
    del model["shapes"]["PutObjectRequest"]["members"]["IfMatch"]
    (folder := tmp_path / "s3/2006-03-01").mkdir(parents=True)
    (folder / "service-2.json").write_text(json.dumps(model))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_DATA_PATH", str(tmp_path))
        done = run("collect", "CartPole-v1", "--episodes", 1, "-o", f"{bucket}/a.zarr", status=1)
    assert "no conditional writes" in done.stderr


def like_ceph(request):
    """It compares If-Match with the bare tag, so one in quotes never matches."""
    if request.command == "PUT" and (tag := request.headers["If-Match"]):
        if tag.startswith('"'):
            return 412, "<Error><Code>PreconditionFailed</Code></Error>"
        request.headers.replace_header("If-Match", f'"{tag}"')
    return None


def test_a_store_that_matches_tags_without_quotes(bucket, files, proxy, monkeypatch, tmp_path):
    proxy.append(like_ceph)
    out, theirs = f"{bucket}/a.zarr", b'{"host": "gone", "process": 1}'
    expected = rlrec.collect(Walk, tmp_path / "a.h5", episodes=3).digest
    assert rlrec.collect(Walk, out, episodes=3).digest == expected

    monkeypatch.setattr(s3_lease, "LEASE_SECONDS", 1.0)
    files.pipe(lock := f"{out}.partial/rlrec.lock", theirs)
    release = s3.S3Place(lock).lock()
    assert files.cat(lock) != theirs
    files.pipe(lock, theirs)
    with pytest.raises(rlrec.RlrecError, match="lost its hold"):
        s3_lease.confirm_lease(f"{out}.partial/part")
    release()
    assert files.cat(lock) == theirs


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
@pytest.mark.parametrize("how", ["ignores", "rejects"])
def test_a_store_without_conditions_is_refused(bucket, files, proxy, monkeypatch, header, how):
    def without_the_condition(request):
        if how == "rejects" and header in request.headers:
            return 501, "<Error><Code>NotImplemented</Code></Error>"
        del request.headers[header]
        return None

    proxy.append(without_the_condition)
    with pytest.raises(rlrec.RlrecError, match="no conditional writes.*RLREC_NO_LOCK=1"):
        rlrec.collect(Walk, f"{bucket}/a.zarr", episodes=2)
    assert files.find(bucket) == []
    if header == "If-Match":
        monkeypatch.setenv("RLREC_NO_LOCK", "1")
        assert len(rlrec.collect(Walk, f"{bucket}/a.zarr", episodes=2)) == 2


def test_a_stream_reads_frames_from_s3_in_few_requests(bucket, tmp_path, monkeypatch):
    local = rlrec.collect(Frames, tmp_path / "a.h5", steps=200)
    remote = rlrec.concat([local], f"{bucket}/a.zarr")
    reads, read = [], s3.S3Place.read
    monkeypatch.setattr(s3.S3Place, "read", lambda *given: reads.append(given) or read(*given))
    np.testing.assert_equal(remote.column("observations"), local.column("observations"))
    assert len(reads) < 30  # for 200 chunks
    streamed = first(remote.chunks(16, horizon=4, history=2, memory=4_000_000), 5)
    np.testing.assert_equal(streamed, first(local.chunks(16, horizon=4, history=2), 5))
