"""The rules that need a GPU, and advice that must be withheld, on traces with known answers."""

import pytest
from traces import A100, Trace, advice, rules, shares

from whyidle import api


def copying(memory):
    def step(trace):
        trace.launch(400, f"Memcpy HtoD ({memory} -> Device)", call="cudaMemcpyAsync")
        trace.launch(600)

    return Trace().steps(step).report()


def test_pageable_copies():
    report = copying("Pageable")
    assert rules(report) == ["pageable-copy"]
    assert report.findings[0].share == pytest.approx(0.4, abs=0.01)


def test_pinning_is_not_advised_for_pinned_copies():
    assert copying("Pinned").findings == []


@pytest.mark.parametrize(("converting_us", "found"), [(300, ["layout-conversion"]), (10, [])])
def test_layout_conversion(converting_us, found):
    def step(trace):
        trace.launch(converting_us, "cudnn::ops::nchwToNhwcKernel<__half>")
        trace.launch(1000 - converting_us, "sm80_xmma_fprop_implicit_gemm_f16f16")

    report = Trace().steps(step).report()
    assert rules(report) == found and ("channels_last=true" in advice(report)) == bool(found)
    assert [each.share for each in report.findings] == pytest.approx([0.3] * len(found), abs=0.01)


def test_allocator_churn():
    def step(trace):
        for _ in range(3):
            trace.host("cudaMalloc", 1000, "cuda_runtime")
            trace.launch(200)

    assert rules(Trace().steps(step).report()) == ["allocator-churn"]


V100 = A100 | {"name": "Tesla V100", "computeMajor": 7}


@pytest.mark.parametrize(
    ("gpu", "kernel", "fix"),
    [
        (A100, "ampere_sgemm_128x64_nn", "tf32=true"),
        (V100, "volta_scudnn_128x64_relu_interior_nn_v1", "autocast=fp16"),
        (A100, "cutlass_80_tensorop_s1688gemm_64x64_32x4_nt_align4", None),
        (A100, "sm80_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x16", None),
        (A100, "vectorized_elementwise_kernel<float>", None),
        (V100 | {"name": "GeForce GTX 1660", "computeMinor": 5}, "volta_sgemm_128x64_nn", None),
        (V100 | {"name": "Tesla P100", "computeMajor": 6}, "maxwell_sgemm_128x64_nn", None),
    ],
)
def test_precision_is_advised_only_where_tensor_cores_go_unused(gpu, kernel, fix):
    report = Trace(gpu).steps(lambda trace: trace.launch(1000, kernel)).report()
    assert [each.fixes[0] for each in report.findings] == ([fix] if fix else [])
    assert "multiple" not in advice(report)


def test_an_idle_gpu_is_told_neither_precision_nor_workers_nor_to_aim_for_100():
    def step(trace):
        trace.fetch(20)
        for _ in range(100):
            trace.launch(3, "ampere_sgemm_32x32_nn", dispatch=20)

    report = Trace().steps(step).report()
    assert rules(report) == ["launch-bound"]
    assert not any(word in advice(report) for word in ("precision", "autocast", "workers", "100%"))
    assert "larger batch" in advice(report) and "changes learning" in advice(report)
    assert report.would_not_help[0].startswith("mixed precision")


def rank(number, collective_us):
    def step(trace):
        trace.launch(1000 - collective_us)
        trace.launch(collective_us, "ncclDevKernel_AllReduce")

    return Trace(rank=number).steps(step)


def test_one_ranks_trace_cannot_rule_out_a_straggler():
    (finding,) = rank(0, 600).report().findings
    assert finding.rule == "exposed-communication" and "straggler" in finding.message


def test_ranks_that_wait_for_a_peer_are_not_told_that_communication_is_slow(tmp_path):
    for number, collective_us in enumerate([600, 10]):
        (tmp_path / f"rank{number}.json").write_bytes(rank(number, collective_us).json())
    report = api.explain([tmp_path])
    assert [(each.rule, each.ranks) for each in report.findings] == [("straggler", [1])]
    assert report.verdict == "straggler"


def test_data_parallel():
    trace = Trace().steps(lambda trace: (trace.host("DataParallel.forward", 5), trace.launch(900)))
    assert rules(trace.report()) == []
    trace.add("kernel", "gemm", 2000, 900, device=1)
    assert rules(trace.report()) == ["data-parallel"]


def test_stacks_give_the_line_and_the_users_caller():
    def step(trace):
        trace.add("python_function", "train.py(7): main", trace.now, 5020)
        trace.add("python_function", "toolkit/score.py(40): rank_all", trace.now + 10, 5000)
        trace.launch(100)
        trace.python(5000)
        trace.launch(100)

    (finding,) = Trace().steps(step).report().findings
    assert finding.rule == "python-overhead"
    places = [(place.file, place.line, place.role, place.code) for place in finding.where]
    assert places == [("toolkit/score.py", 40, "time", None), ("train.py", 7, "caller", None)]


@pytest.mark.parametrize(("long_every", "computing"), [(50, False), (1, True)])
def test_an_operator_that_is_long_only_rarely_was_preempted(long_every, computing):
    trace = Trace(gpu=None)

    def step(trace):
        for number in range(200):
            length = 5 if number % long_every else 4000
            trace.add("cpu_op", "aten::mul", trace.now, length, **{"Input Dims": [[16, 8]]})
            trace.now += length + 2

    report = trace.steps(step).report()
    assert (shares(report).get("compute", 0) > 0.5) == computing


def test_launches_that_come_only_just_in_time_are_launch_bound():
    """The host's dispatch then hides behind each launch's latency, which counts as queued."""

    def step(trace):
        for _ in range(200):
            trace.launch(3, dispatch=8, latency=5)

    report = Trace().steps(step).report()
    assert shares(report)["queued"] > 0.5 and rules(report) == ["launch-bound"]
    assert report.findings[0].at_most > 1.5


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("void dpsk::ep::internode::dispatch<false, 2>(int4*)", "communication"),
        ("void vllm::cross_device_reduce_1stage<half, 2>(int)", "communication"),
        ("void at::native::reduce_kernel<512, AllReduceLike>(int)", "compute"),
    ],
)
def test_communication_kernels_that_are_not_nccls(name, cause):
    assert shares(Trace().steps(lambda t: t.launch(1000, name)).report())[cause] > 0.9
