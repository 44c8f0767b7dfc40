"""Programs with one fault each, and the same programs with the advice followed."""

import json
import time

import pytest
import torch

import d2l_parallel as dp


def slow_input(mended):
    def load():
        time.sleep(0.01)
        return torch.ones(8, pin_memory=True)

    ready = [load() for _ in range(4)]

    def program():
        for i in range(4):
            (ready[i] if mended else load()).cuda(non_blocking=True)
            torch.cuda._sleep(6_000_000)

    return program


def tiny_kernels(mended):
    x = torch.zeros(400, 2**15, device="cuda")
    return lambda: [x.add_(1) for _ in range(150)] if mended else [row.add_(1) for row in x]


def early_reads(mended):
    x = torch.zeros(1, device="cuda")

    def program():
        for _ in range(10):
            torch.cuda._sleep(8_000_000)
            x.detach() if mended else x.item()
            for _ in range(60):
                x.add_(1)

    return program


def pageable_copies(mended):
    x = torch.zeros(2**23, pin_memory=mended)

    def step(_):
        torch.cuda._sleep(8_000_000)

    if mended:
        return lambda: list(dp.pipeline(step, [x] * 12))
    return lambda: [step(x.cuda()) for _ in range(12)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "kind", "culprit"),
    [
        (slow_input, "input", "load"),
        (tiny_kernels, "launch", "aten::add_"),
        (early_reads, "sync", "aten::item"),
        (pageable_copies, "copy", "not pinned"),
    ],
)
def test_fault_is_found_and_its_cure_removes_it(make, kind, culprit):
    def findings(mended):
        program = make(mended)
        for _ in range(2):
            with dp.profile(with_stack=not mended) as p:
                program()
        print(p.trace.diagnose())
        return {finding.kind: finding for finding in p.trace.diagnose()}

    before, after = findings(False), findings(True)
    assert next(k for k in before if k != "compute") == kind
    assert culprit in before[kind].evidence
    assert kind not in after and next(iter(after)) == "compute"


@pytest.fixture
def diagnosed(tmp_path):
    """Diagnose rows of (category, name, start, end, correlation), in microseconds."""

    def diagnose(*rows):
        events = [
            {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": end - start}
            | {"pid": 0, "tid": "nccl" in name, "args": {"correlation": correlation}}
            for cat, name, start, end, correlation in rows
        ]
        (tmp_path / "t.json").write_text(json.dumps(events))
        return {
            f.kind: round(f.seconds * 1e6) for f in dp.load_trace(tmp_path / "t.json").diagnose()
        }

    return diagnose


def launched(at, start, end, name="k"):
    return [("cuda_runtime", "cudaLaunchKernel", at, at, at), ("kernel", name, start, end, at)]


def test_waiting_on_a_busy_gpu_is_no_problem(diagnosed):
    wait = ("cuda_runtime", "cudaDeviceSynchronize", 1, 1000, -1)
    assert diagnosed(*launched(0, 0, 1000), wait) == {"compute": 1000}


def test_a_wait_is_blamed_only_for_the_lead_that_it_lost(diagnosed):
    wait = ("cuda_runtime", "cudaStreamSynchronize", 100, 300, -1)
    got = diagnosed(*launched(0, 0, 300), wait, *launched(800, 800, 900))
    assert got == {"compute": 400, "launch": 300, "sync": 200}


def test_only_communication_that_hides_behind_nothing_counts(diagnosed):
    got = diagnosed(*launched(0, 0, 600), *launched(1, 400, 1000, "ncclDevKernel_AllReduce"))
    assert got == {"compute": 600, "communication": 400}


def test_the_profilers_own_pause_is_nobodys_fault(diagnosed):
    pause = ("overhead", "Activity Buffer Request", 100, 800, -1)
    assert diagnosed(*launched(0, 0, 100), pause, *launched(800, 800, 900)) == {"compute": 200}


def test_names_of_regions_decide_nothing(diagnosed):
    region = ("user_annotation", "data loading input sync", 0, 900, -1)
    assert list(diagnosed(region, *launched(0, 0, 100), *launched(800, 800, 900)))[0] == "launch"
