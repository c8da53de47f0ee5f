"""onnxruntime's own Python layer, over a CUDA provider that is only pretended.

The native session runs on the CPU. It claims the provider, and fails where a test says so.
"""

import importlib.metadata

import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

import rlrec
from tests.heavy.policies.test_exported import Heads, export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Gpu:
    def __init__(self):
        self.fails_in, self.events = None, []


@pytest.fixture
def gpu(monkeypatch):
    gpu, real_session = Gpu(), native.InferenceSession

    class Session:
        def __init__(self, options, *arguments):
            self._real, self._options = real_session(options, *arguments), options

        def initialize_session(self, providers, settings, *arguments):
            self._providers = providers
            if CUDA in providers:
                gpu.events.append(f"deterministic: {self._options.use_deterministic_compute}")
                if gpu.fails_in == "start":
                    raise RuntimeError("CUDA failure 2: out of memory")
            self._real.initialize_session([CPU], [{}], *arguments)

        def get_providers(self):
            return self._providers

        def run(self, *arguments):
            if CUDA in self._providers and gpu.fails_in == "run":
                raise native.EPFail("CUDNN_STATUS_EXECUTION_FAILED")
            return self._real.run(*arguments)

        def __getattr__(self, name):
            return getattr(self._real, name)

    monkeypatch.setattr(native, "InferenceSession", Session)
    for module in (native, onnxruntime):
        monkeypatch.setattr(module, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: gpu.events.append("preloaded"))
    for module in ("base.devices", "policies.checkpoints.onnx_model"):
        monkeypatch.setattr(f"rlrec.{module}.gpu_name", lambda: "A GPU")
    return gpu


def source_of(folder, device=None):
    path = export(Heads(logits=2), "onnx", folder)
    dataset = rlrec.collect("CartPole-v1", folder / "a.h5", policy=path, device=device, episodes=1)
    return dataset.manifest["sources"][0]


@pytest.mark.filterwarnings("ignore:.*wastes a GPU")
def test_the_libraries_are_preloaded_and_the_kernels_deterministic(gpu, tmp_path):
    assert source_of(tmp_path, "cuda")["versions"]["gpu"] == "A GPU"
    assert gpu.events == ["preloaded", "deterministic: True"]


@pytest.mark.parametrize(
    ("fails_in", "device"), [("run", "cuda"), ("run", "auto"), ("start", "cuda")]
)
def test_a_failure_of_the_gpu_is_an_error(gpu, tmp_path, fails_in, device):
    gpu.fails_in = fails_in
    with pytest.raises(rlrec.RlrecError, match=r"on the GPU \(.*CUD.*--device cpu"):
        source_of(tmp_path, device)


def test_auto_falls_back_at_the_start_and_the_manifest_says_so(gpu, tmp_path, capsys):
    gpu.fails_in = "start"
    source = source_of(tmp_path, "auto")
    assert "gpu" not in source["versions"] and "device" not in source["recipe"]
    assert not capsys.readouterr().out


def test_a_build_under_another_name_is_in_the_versions(tmp_path, monkeypatch):
    (folder := tmp_path / "onnxruntime_openvino-9.9.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: onnxruntime-openvino\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnxruntime, "package_name", "onnxruntime-openvino")
    assert importlib.metadata.version("onnxruntime-openvino") == "9.9"
    versions = source_of(tmp_path)["versions"]
    assert versions["onnxruntime-openvino"] == "9.9" and "onnxruntime" not in versions
