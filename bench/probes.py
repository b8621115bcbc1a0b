"""Tries the assumptions that only a GPU can confirm: `probes.py DEVICE NAME...` prints a line of JSON for each.

A probe raises if its assumption is wrong. On the CPU the same code runs, which only shows that the probe itself works.
"""

import contextlib
import ctypes
import io
import json
import mmap
import os
import sqlite3
import statistics
import sys
import tempfile
import time

import torch
from offplan import _native, _torch
from offplan._memory import opening
from offplan._memory.buffers import GRADIENT
from offplan._memory.registry import Registry
from offplan._memory.self_test import run as run_self_test
from offplan._session import launch
from offplan._session.session import Session
from offplan._torch import allocator
from torch import nn
from torch.nn import functional

MIB = 1 << 20
PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
mappings = []  # Tensors point into these until the process ends.


def expect(condition, message):
    if not condition:
        raise AssertionError(message)


def is_gpu(device):
    return device.type == "cuda"


def synchronize(device):
    torch.get_device_module(device).synchronize()


def random(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype)


def pinned(device, size):
    """Host memory, pinned the way that the runtime does it: a tensor over it, and its address for the device."""
    mappings.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    host = torch.frombuffer(mappings[-1], dtype=torch.uint8)
    if not is_gpu(device):
        return host, host.data_ptr()
    synchronize(device)  # Makes the context current.
    driver, start, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(host.data_ptr()), ctypes.c_uint64()
    result = driver.cuMemHostRegister_v2(start, ctypes.c_size_t(size), PORTABLE_AND_MAPPED)
    expect(result == 0, f"cuMemHostRegister returned {result}")
    result = driver.cuMemHostGetDevicePointer_v2(ctypes.byref(address), start, 0)
    expect(result == 0, f"cuMemHostGetDevicePointer returned {result}")
    return host, address.value


def send_home(tensor):
    """Repoints a tensor at a mapped copy of itself."""
    storage = tensor.untyped_storage()
    host, address = pinned(tensor.device, storage.nbytes())
    host.copy_(_torch.view(storage))
    _native.repoint(_torch.key_of(storage), address, storage.nbytes())
    return tensor


def mapped_copy_of(tensor):
    return send_home(tensor.detach().clone())


def allocated_so_far(device):
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"] if is_gpu(device) else 0


def open_engine(device):
    opening.prepare()
    client = opening.device_at(device, None)
    return client.open_engine(None, None, False, True), client


def layout(device):
    _torch.probe()
    tensor, donor = torch.ones(MIB, device=device), torch.zeros(MIB, device=device)
    alias, key, address = tensor[1:], _torch.storage_key(tensor), tensor.data_ptr()
    expect(_native.peek(key) == (address, address, tensor.nbytes), f"a storage reads as {_native.peek(key)}")
    _native.transplant(key, _torch.storage_key(donor))
    expect(alias.sum() == 0 and alias.device == device, "an alias did not follow its storage")
    return {"torch": torch.__version__, "device": torch.cuda.get_device_name() if is_gpu(device) else "CPU"}


def step_with(tensor, **options):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.AdamW([tensor], **options).step()


def check_watch(tensor):
    """Every write must clear the mark, in place. A read that clears it costs a needless copy, so those are listed."""
    open_engine(tensor.device)
    device, storage, key, other = tensor.device, tensor.untyped_storage(), _torch.storage_key(tensor), tensor.clone()
    address, heads = tensor.data_ptr(), tensor.view(torch.bfloat16).view(2, 4, -1, 64)

    def clears(name, access):
        before = allocated_so_far(device)
        _torch.watch(storage)
        expect(allocated_so_far(device) == before, f"watching made a copy, before {name}")
        expect(_native.peek(key)[1] != address, f"watching left no mark, before {name}")
        access()
        expect(_native.peek(key)[0] == address, f"{name} moved the storage")
        return _native.peek(key)[1] == address

    writes = {
        "add_": lambda: tensor.add_(1),
        "data": lambda: tensor.data[3].zero_(),
        "copy_": lambda: tensor.copy_(other),
        "copy_ from the host": lambda: tensor.copy_(other.cpu()),
        "out=": lambda: torch.mm(other, other, out=tensor),
        "normal_": tensor.normal_,
        "foreach": lambda: step_with(tensor, foreach=True),
        "fused": lambda: step_with(tensor, fused=True),
        "list kernel": lambda: torch._foreach_mul_([tensor], 0.5),
        "unscaling": lambda: torch._amp_foreach_non_finite_check_and_unscale_([tensor], other[0, :1], other[1, :1]),
    }
    reads = {
        "sum": tensor.sum,
        "cast": tensor.bfloat16,
        "cpu": tensor.cpu,
        "linear": lambda: functional.linear(other.clone().requires_grad_(), tensor, other[0]).sum().backward(),
        "layer_norm": lambda: functional.layer_norm(tensor, tensor.shape[1:]),
        "embedding": lambda: functional.embedding(torch.arange(8, device=device), tensor),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
    }
    missed = [name for name, write in writes.items() if not clears(name, write)]
    expect(not missed, f"these writes went unseen: {missed}")
    taken = [name for name, read in reads.items() if clears(name, read)]
    expect(not is_gpu(device) or "attention" not in taken, "attention in bfloat16 counts as a write")
    return {"reads_taken_for_writes": taken}


def watch_block(device):
    return check_watch(random(device, 256, 256))


def watch_mapped(device):
    return check_watch(send_home(random(device, 256, 256)))


def round_trip(device):
    """The runtime itself sends a tensor home, and brings it back with what was written there."""
    engine, client = open_engine(device)
    tensor = random(device, 4 * MIB)
    alias, expected, registry = tensor[5:], tensor + 1, Registry(engine, client)
    buffer = registry.adopt(tensor, GRADIENT)
    before = client.sample()[0]
    engine.make_room([])
    expect(buffer.away, "the tensor did not leave")
    expect(not is_gpu(device) or client.sample()[0] <= before - tensor.nbytes, "its block was not freed")
    tensor.add_(1)
    engine.restore()
    expect(not buffer.away and torch.equal(alias, expected[5:]), "the tensor did not come back as it was written")
    return {}


def check_same(function, *inputs):
    """Results and gradients over mapped memory are the ones over device memory."""
    results = []
    for place in (torch.clone, mapped_copy_of):
        leaves = [place(tensor).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output, leaves, torch.ones_like(output))])
    expect(all(map(torch.equal, *results)), f"results differ in {inputs[0].dtype}")


def mapped_matmul(device):
    for dtype in (torch.float32, torch.bfloat16):
        side = 2048 if is_gpu(device) else 64
        check_same(torch.mm, *(random(device, side, side, dtype=dtype) for _ in range(2)))
        check_same(functional.linear, *(random(device, *shape, dtype=dtype) for shape in [(side, side)] * 2 + [[side]]))
    return {}


def mapped_attention(device):
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    attend = functional.scaled_dot_product_attention
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [random(device, 2, 4, 256, 64, dtype=dtype) for _ in range(3)]
        # The default kernel first, which may not be the one that has a repeatable backward pass.
        expect(torch.equal(attend(*inputs), attend(*map(mapped_copy_of, inputs))), f"outputs differ in {dtype}")
        torch.use_deterministic_algorithms(True)
        check_same(attend, *inputs)
        torch.use_deterministic_algorithms(False)
    return {}


def delay(device):
    """Keeps the GPU busy, so that a copy which ignores the stream's order sees old data."""
    if is_gpu(device):
        torch.cuda._sleep(100_000_000)


def mapped_cpu(device):
    plain = random(device, 512, 512)
    mapped = mapped_copy_of(plain)
    for name, read in {
        "cpu": torch.Tensor.cpu,
        "strided": lambda t: t.T[1:].cpu(),
        "item": lambda t: t[1, 2].item(),
    }.items():
        expected = read(plain.add_(1))
        delay(device)
        found = read(mapped.add_(1))
        expect(torch.equal(torch.as_tensor(found), torch.as_tensor(expected)), f"{name} read other values")
    return {}


def mapped_copy(device):
    places = {"device": torch.clone, "mapped": mapped_copy_of, "host": lambda tensor: tensor.to("cpu", copy=True)}
    for pair in (("device", "mapped"), ("mapped", "device"), ("mapped", "mapped"), ("host", "mapped")):
        values = random(device, 512, 512)
        source, target = places[pair[0]](values), places[pair[1]](torch.zeros_like(values))
        delay(device)
        target.fill_(7).copy_(source.add_(1))
        expect(torch.equal(target, values + 1), f"a copy from {pair[0]} to {pair[1]} memory went wrong")
    return {}


def mapped_save(device):
    plain, file = random(device, 512, 512), io.BytesIO()
    mapped = mapped_copy_of(plain)
    delay(device)
    torch.save(mapped.add_(1), file)
    file.seek(0)
    loaded = torch.load(file)
    expect(loaded.device == device and torch.equal(loaded, plain + 1), "the file holds something else")
    return {}


def check_optimizer(device, **options):
    start, results = [random(device, 256, 256) for _ in range(3)], []
    for place in (lambda tensor: tensor, send_home):
        parameters = [place(tensor.clone()) for tensor in start]
        optimizer = torch.optim.AdamW(parameters, **options)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = place(parameter.sin())
            optimizer.step()
            for state in optimizer.state.values():
                place(state["exp_avg"]), place(state["exp_avg_sq"])
        results.append(parameters)
    expect(all(map(torch.equal, *results)), "the weights differ")
    return {}


def mapped_foreach(device):
    return check_optimizer(device, foreach=True)


def mapped_fused(device):
    return check_optimizer(device, fused=True)


def twin_on_stream(device):
    """The copy that parts a twin follows the work that is queued on the script's own stream."""
    open_engine(device)
    streams = torch.get_device_module(device)
    with streams.stream(streams.Stream()):
        tensor = torch.zeros(MIB, device=device)
        delay(device)
        twin = _torch.twin(tensor.fill_(2).untyped_storage())
        found = tensor.add_(1).mean().item(), _torch.view(twin, like=tensor).mean().item()
    expect(found == (3, 2), f"the tensor and its twin hold {found}")
    return {}


def triton_reads(device):
    if not is_gpu(device):
        return {}
    from triton_add import add

    open_engine(device)
    tensors = [random(device, 1024) for _ in range(3)]
    for tensor in tensors:
        _torch.watch(tensor.untyped_storage())
    add[(1,)](*tensors, SIZE=1024)
    marks = [_torch.is_watched(_torch.storage_key(tensor)) for tensor in tensors]
    expect(marks == [True, True, False], f"the marks of two inputs and an output are {marks}")
    expect(torch.equal(tensors[0] + tensors[1], tensors[2]), "the kernel computed something else")
    return {}


def self_test(device):
    random(device, 8)
    began = time.perf_counter()
    open_engine(device)
    figures = {"open_s": time.perf_counter() - began}
    if is_gpu(device):  # Opening also loads the kernels, and finds the operators to watch.
        engine, began = open_engine(device)[0], time.perf_counter()
        run_self_test(device, engine)
        figures["self_test_s"] = time.perf_counter() - began
        expect(figures["self_test_s"] < 0.5, f"the self-test is slow: {figures}")
    return figures


def stitching(device):
    """A block that no hole can take is mapped from scattered chunks, works like any other, and needs no wait."""
    if not is_gpu(device):
        return {}
    engine, client = open_engine(device)
    burn = burner(device)
    burn()
    client.keep_reserve(lambda _: 0)
    _native.reserve_set_budget(2048 * MIB)
    blocks = [torch.ones(64 * MIB, dtype=torch.uint8, device=device) for _ in range(28)]
    del blocks[::2]
    allocator.empty_cache()  # What PyTorch had before the heap goes with a wait.
    for _ in range(12):
        burn()
    began = time.perf_counter()
    large = torch.empty(8192, 24576, device=device)
    figures = {"bytes": large.nbytes, "host_s": time.perf_counter() - began, **client.stats()}
    expect(figures["stitched_blocks"] == 1, f"the block was not stitched: {figures}")
    expect(not torch.cuda.current_stream().query(), f"stitching waited for the GPU: {figures}")
    expected = large.normal_().sum(0)
    large.copy_(large.cpu() * 2)
    expect(torch.equal(large.sum(0), expected * 2), "a copy across chunks went wrong")
    expect(all(block.min() == block.max() == 1 for block in blocks), "it shares memory with another block")
    engine.close()
    return figures


def context_size(device):
    random(device, 64, 64).matmul(random(device, 64, 64))
    engine, _ = open_engine(device)
    _native.heap_release()  # On the CPU the new tensor would get pages that are counted already.
    before, size = engine.process_bytes(), (1024 if is_gpu(device) else 64) * MIB
    tensor = torch.ones(size, dtype=torch.uint8, device=device)
    synchronize(device)
    after = engine.process_bytes()
    expect(abs(after - before - tensor.nbytes) < size / 8, f"{size} more bytes counted as {after - before}")
    if not is_gpu(device):
        return {}
    free, total = torch.cuda.mem_get_info()
    context = after - torch.cuda.memory_reserved()
    expect(64 * MIB < context < 2048 * MIB, f"the context counts as {context} bytes")
    # NVML does not know a container's process ids, and the runtime then counts the whole card.
    return {
        "context_bytes": context,
        "process_bytes": after,
        "card_bytes": total - free,
        "by_nvml": after != total - free,
    }


def burner(device):
    """Returns a function that keeps the device busy for some tens of milliseconds."""
    side, dtype = (8192, torch.bfloat16) if is_gpu(device) else (256, torch.float32)
    matrix, product = random(device, side, side, dtype=dtype), random(device, side, side, dtype=dtype)
    return lambda: [torch.mm(matrix, matrix, out=product) for _ in range(24)]


def overlap(device):
    streams, size, burn = torch.get_device_module(device), (1024 if is_gpu(device) else 4) * MIB, burner(device)

    def copier(outward):
        stream, block, host = (
            streams.Stream(),
            torch.ones(size, dtype=torch.uint8, device=device),
            pinned(device, size)[0],
        )

        def copy():
            with streams.stream(stream):
                (host if outward else block).copy_(block if outward else host, non_blocking=True)

        return copy

    def seconds(*jobs):
        synchronize(device)
        began = time.perf_counter()
        for job in jobs:
            job()
        synchronize(device)
        return time.perf_counter() - began

    out, back = copier(True), copier(False)
    runs = {"compute_s": [burn], "out_s": [out], "in_s": [back], "duplex_s": [out, back], "all_s": [out, back, burn]}
    figures = {name: min(seconds(*jobs) for _ in range(4)) for name, jobs in runs.items()}
    alone = figures["compute_s"], figures["duplex_s"]
    figures |= {"copy_bytes": size, "hidden_share": (sum(alone) - figures["all_s"]) / min(alone)}
    expect(not is_gpu(device) or figures["hidden_share"] > 0.7, f"copies and compute take turns: {figures}")
    return figures


def small_copies(device):
    """The script's own small copies get through while the runtime's large ones have the link."""
    streams, size = torch.get_device_module(device), (4096 if is_gpu(device) else 4) * MIB
    engine, client = open_engine(device)
    large, registry = torch.ones(size, dtype=torch.uint8, device=device), Registry(engine, client)
    small, host, side = torch.ones(4096, dtype=torch.uint8, device=device), pinned(device, 4096)[0], streams.Stream()
    registry.adopt(large, GRADIENT)

    def race(move, target, source):
        """The small copy is on a stream that the runtime does not know, so only the copy engine can hold it up."""
        synchronize(device)
        move()
        began = time.perf_counter()
        time.sleep(0.005)  # Until the large copy is under way.
        with streams.stream(side):
            target.copy_(source)
        small_s = time.perf_counter() - began - 0.005
        synchronize(device)
        return small_s, time.perf_counter() - began

    figures = {"copy_bytes": size}
    figures["small_out_s"], figures["large_out_s"] = race(lambda: engine.make_room([]), host, small)
    figures["small_in_s"], figures["large_in_s"] = race(engine.restore, small, host)
    held_up = [way for way in ("out", "in") if figures[f"small_{way}_s"] > figures[f"large_{way}_s"] / 4]
    expect(not is_gpu(device) or not held_up, f"a small copy waited for the large one: {figures}")

    # Letting them through must not slow ours down, even beside kernels that fill the GPU.
    burn, compute = burner(device), streams.Stream()
    large.add_(1)
    synchronize(device)
    with streams.stream(compute):
        for _ in range(12):
            burn()
    began = time.perf_counter()
    engine.make_room([])
    small[0].item()  # Waits for this stream, which waits for the copy, and not for the other.
    figures["large_out_beside_compute_s"] = time.perf_counter() - began
    synchronize(device)
    engine.restore()
    slowdown = figures["large_out_beside_compute_s"] / figures["large_out_s"]
    expect(not is_gpu(device) or slowdown < 1.25, f"copies are slower beside compute: {figures}")
    return figures


def timed(device, job):
    """The device's time for a job. The host then idles, which CUPTI must not count."""
    if not is_gpu(device):
        began = time.perf_counter()
        job()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    job()
    end.record()
    end.synchronize()
    time.sleep(0.03)
    return start.elapsed_time(end) / 1e3


def cupti(device):
    """A recording's compute times against CUDA events, on the main thread and on autograd's."""
    burn, steps, events_s = burner(device), 3, {"forward": [], "backward": []}
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "probe.db")
        settings = {"mode": "record", "output": path, "steps": steps, "spill_dir": None, "command": "probe"}
        launch.start(settings, lambda _: None)
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).to(device)
        model[0].register_forward_hook(lambda *_: events_s["forward"].append(timed(device, burn)))
        model[0].weight.register_hook(lambda _: events_s["backward"].append(timed(device, burn)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        while not os.path.exists(path):  # One more step would end the process.
            model(random(device, 256, 256)).mean().backward()
            optimizer.step()
        Session.current.detach()
        with contextlib.closing(sqlite3.connect(path)) as profile:
            (clock,) = profile.execute("SELECT clock FROM profile").fetchone()
            profile_s = dict(profile.execute("SELECT phase, sum(compute_s) FROM ticks GROUP BY phase"))
    ratios = {phase: profile_s[phase] / statistics.median(times[-steps:]) for phase, times in events_s.items()}
    figures = {"clock": clock, "profile_s": profile_s, "events_s": events_s}
    figures |= {f"{phase}_ratio": ratio for phase, ratio in ratios.items()}
    if is_gpu(device):
        expect(clock == "CUPTI activity records", f"records are missing: {figures}")  # It would name any loss.
        expect(all(0.9 < ratio < 1.1 for ratio in ratios.values()), f"the clocks disagree: {figures}")
    return figures


PROBES = {
    probe.__name__: probe
    for probe in (
        *(layout, watch_block, watch_mapped, round_trip, mapped_matmul, mapped_attention, mapped_cpu, mapped_copy),
        *(mapped_save, mapped_foreach, mapped_fused, twin_on_stream, triton_reads, self_test, stitching),
        *(context_size, overlap, small_copies, cupti),
    )
}

if __name__ == "__main__":
    where = torch.empty(0, device=sys.argv[1]).device
    for name in sys.argv[2:] or PROBES:
        figures = PROBES[name](where)
        synchronize(where)  # A kernel's fault shows only now.
        print(json.dumps({"probe": name, **figures}), flush=True)
