"""--compile, and the absence of host synchronisation in a step."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import ROUNDING_TOLERANCE, assert_same_run, interrupt_after, read_jsonl
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import train
from extras import toy
from extras.baselines import METHODS
from model import load_backbone, run_encoder
from support import attention, compilation
from support.config import Config
from support.errors import UserError

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
METHOD_FLAGS = [["--method", "scd+lwf+slkd+fkd+spd", "--corrupt", "random", "--clip", "1"], ["--method", "scd"]]
METHOD_FLAGS += [["--method", method.name] for method in METHODS]


@pytest.fixture
def fresh_compiler(monkeypatch):
    """Small size multiples give the test domains several padded shapes."""
    monkeypatch.setattr(compilation, "SIZE_MULTIPLE", 8)
    monkeypatch.setattr(compilation, "find_compilation_error", lambda: None)
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def eager_encoder(monkeypatch):
    """The compiled path's padding, with the compiler itself left out."""
    monkeypatch.setattr(compilation, "compile_function", lambda encoder: encoder)
    monkeypatch.setattr(compilation, "find_compilation_error", lambda: None)


@pytest.fixture(scope="module")
def wide_backbone(tmp_path_factory):
    """Two layers compile faster, and heads of width 32 have a FlashAttention kernel."""
    directory = tmp_path_factory.mktemp("wide")
    toy.write_backbone(directory, hidden_size=64, num_attention_heads=2)
    return directory


def test_compiled_run_matches_eager_with_one_graph(run_training, fresh_compiler, wide_backbone):
    flags = ["--backbone", wide_backbone]
    with interrupt_after(10):
        run_training(*flags, "--compile", "on")
    assert_same_run(
        run_training(*flags, "--compile", "on"), run_training(*flags, out="eager"), tolerance=ROUNDING_TOLERANCE
    )
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.parametrize("flags", METHOD_FLAGS, ids=lambda flags: flags[1])
def test_compiled_path_has_fixed_weight_addresses_and_its_padding_has_no_effect(
    run_training, get_direct_run, eager_encoder, monkeypatch, flags
):
    """torch treats a module's tensors as static inputs of a CUDA graph, and records again whenever one moves."""
    weights_by_model = {}  # holding each tensor keeps its address from being reused

    def check_addresses(model, *inputs):
        weights = [weight.detach() for weight in model.vilt.parameters()]
        first_weights = weights_by_model.setdefault(model, weights)
        assert [weight.data_ptr() for weight in weights] == [weight.data_ptr() for weight in first_weights]
        return run_encoder(model, *inputs)

    monkeypatch.setattr(compilation, "compile_function", lambda _: check_addresses)
    padded_run = run_training(*flags, "--compile", "on")
    eager_run = get_direct_run(*flags)
    assert weights_by_model
    assert_same_run(padded_run, eager_run, tolerance=ROUNDING_TOLERANCE)
    torch.testing.assert_close(
        *(torch.load(run / "3-c.pt")["memory"] for run in (padded_run, eager_run)), atol=1e-2, rtol=1e-3
    )


def test_encoder_hooks_see_no_padding_rows(build_second_domain_step, model, eager_encoder):
    step, batch = build_second_domain_step("--method", "sft")
    row_counts = []
    layer = model.vilt.encoder.layer[0].intermediate
    layer.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    with compilation.compile_encoders(step, "on", 1):
        step(batch)
    assert row_counts == [sum(batch.token_counts)]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_module_hook_prevents_compilation(model, kind):
    layer = model.vilt.pooler.dense
    layer.weight.register_hook(torch.zeros_like)  # a parameter's hook runs outside the compiled function
    assert not compilation.must_run_eagerly(model.vilt)
    getattr(layer, f"register_{kind}_hook")(Mock())
    assert compilation.must_run_eagerly(model.vilt)


def compute_reference_varlen_attention(query, key, value, query_offsets, key_offsets, max_query_count, max_key_count):
    """varlen_attn on any device, with assertions for the preconditions that its CUDA kernel does not check."""
    token_counts = query_offsets.diff().tolist()
    assert query_offsets.dtype == torch.int32 and query_offsets.equal(key_offsets)
    assert query_offsets[0] == 0 and query_offsets[-1] == len(query)
    assert min(token_counts) > 0 and max(token_counts) <= min(max_query_count, max_key_count)
    inputs = (x.transpose(0, 1).split(token_counts, dim=1) for x in (query, key, value))
    return torch.cat(list(map(F.scaled_dot_product_attention, *inputs)), dim=1).transpose(0, 1)


@pytest.mark.parametrize("size_multiple", [1, 8, 128])
def test_flash_attention_arguments_give_eager_terms(
    build_second_domain_step, eager_encoder, monkeypatch, size_multiple
):
    kernel = Mock(side_effect=compute_reference_varlen_attention)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    monkeypatch.setattr(attention, "supports_flash_attention", lambda _: True)
    monkeypatch.setattr(compilation, "SIZE_MULTIPLE", size_multiple)
    step, batch = build_second_domain_step()
    expected_terms = step(batch)
    kernel.assert_not_called()
    with compilation.compile_encoders(step, "on", 1):
        torch.testing.assert_close(step(batch), expected_terms)
    kernel.assert_called()


def test_flash_attention_traces_as_one_graph(fresh_compiler, monkeypatch):
    """Meta tensors need no kernel, so torch's own varlen_attn is traced, forward and backward, without a GPU."""
    monkeypatch.setattr(attention, "supports_flash_attention", lambda _: True)
    compiled_attention = torch.compile(attention.compute_attention, fullgraph=True, backend="aot_eager")
    for T, R in [(256, 640), (384, 896)]:
        query = torch.zeros(R, 12, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
        mask = torch.ones(4, T, dtype=torch.bool, device="meta")
        packing = attention.build_packing(mask, [R // 4 - 1] * 4, padding_row_count=4)
        torch._dynamo.mark_dynamic(query, 0)
        torch._dynamo.mark_dynamic(mask, 1)
        compiled_attention(query, query, query, packing).sum().backward()
        assert query.grad.shape == query.shape
    assert counters["stats"]["unique_graphs"] == 1


@needs_gpu
@pytest.mark.parametrize("method", ["scd", "dkd-like", "scd-plus", "replay"])
def test_cuda_graphs_under_ddp_match_eager(run_training, wide_backbone, tmp_path, monkeypatch, method):
    replay_graph = Mock(wraps=torch.cuda.CUDAGraph.replay)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replay_graph(graph))
    flags = ["--backbone", wide_backbone, "--method", method, "--precision", "bf16", "--epochs", 4, "--lr", 1e-3]
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        compiled_log = read_jsonl(run_training(*flags, "--compile", "on") / "log.jsonl")
    finally:
        dist.destroy_process_group()
    eager_log = read_jsonl(run_training(*flags, out="eager") / "log.jsonl")
    for name in eager_log[-1].keys() - {"domain"}:
        actual, expected = (
            torch.tensor([float(line.get(name, 0)) for line in log]) for log in (compiled_log, eager_log)
        )
        assert (actual - expected).norm() <= 0.1 * expected.norm() + 1e-6, name
    assert replay_graph.call_count > len(compiled_log)
    assert not counters["inductor"]["cudagraph_skips"]


@needs_gpu
def test_flash_attention_matches_float32(build_second_domain_step, wide_backbone, eager_encoder):
    _, batch = build_second_domain_step()
    outputs = []
    for precision in ("bf16", "fp32"):
        model = load_backbone(wide_backbone, precision)
        with compilation.compile_encoders(model, "on", 1):
            features = model(batch)
        outputs.append((features, *torch.autograd.grad(features.mean(), model.vilt.embeddings.position_embeddings)))
    for actual, expected in zip(*outputs, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


class SynchronizationDetector(TorchDispatchMode):
    """Records the operations whose result depends on tensor values, so that a GPU's host would wait for them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask_index = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(index is not None and index.dtype == torch.bool for index in args[1])
        )
        if has_mask_index or name in ("nonzero", "masked_select", "_local_scalar_dense"):
            self.operations.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "flags", [flags for flags in METHOD_FLAGS if "replay" not in flags], ids=lambda flags: flags[1]
)
def test_step_does_not_synchronize(build_second_domain_step, monkeypatch, flags):
    step, batch = build_second_domain_step(*flags)
    optimizer = train.build_optimizer(step)
    step.teacher.recall(batch)
    if flags[1] == "ewc":
        step.end_domain()
    monkeypatch.setattr(torch, "randint", lambda *_: 1)  # --corrupt random draws its seed on the host
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("tolist() synchronises"))
    with SynchronizationDetector() as detector:
        sum(step(batch).values()).backward()
    assert detector.operations == []
    if torch.cuda.is_available():
        step.update(optimizer)
        torch.cuda.set_sync_debug_mode("error")
        try:
            sum(step(batch).values()).backward()
            step.update(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_auto_compiles_only_long_gpu_runs(monkeypatch, capsys):
    monkeypatch.setattr(compilation, "find_compilation_error", lambda: None)
    monkeypatch.setattr(compilation, "get_device", lambda: torch.device("cpu"))
    assert not compilation.should_compile("auto", 10**6) and compilation.should_compile("on", 1)
    monkeypatch.setattr(compilation, "get_device", lambda: torch.device("cuda"))
    assert compilation.should_compile("auto", 10**6)
    assert not compilation.should_compile("auto", 100) and not compilation.should_compile("off", 10**6)
    assert not compilation.should_compile(Config().compile, 10**6)

    monkeypatch.setattr(compilation, "find_compilation_error", lambda: "no compiler")
    assert not compilation.should_compile("auto", 10**6)
    assert capsys.readouterr().out == "training eagerly, since compilation is unavailable: no compiler\n"
    with pytest.raises(UserError, match="no compiler.*--compile off"):
        compilation.should_compile("on", 1)


@pytest.mark.parametrize("setting", ["off", "on"])
def test_cudnn_attention_is_disabled_inside_encoder_only(build_second_domain_step, eager_encoder, monkeypatch, setting):
    step, batch = build_second_domain_step()
    backend_states = []

    def record_backends(*args):
        backend_states.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return attention.compute_attention(*args)

    monkeypatch.setattr("model.compute_attention", record_backends)
    with compilation.compile_encoders(step, setting, 1):
        step(batch)
    assert set(backend_states) == {(False, True)} and torch.backends.cuda.cudnn_sdp_enabled()
