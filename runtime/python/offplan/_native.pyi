import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, UntypedStorage, nn

_B = TypeVar("_B", bound=Block)
_T = TypeVar("_T")

VERSION: str
MIN_BYTES: int
CPU_ALIGNMENT: int
FAR_BIT: int
WANTS_OPERATIONS: int
WANTS_TAPE: int
WANTS_CALLS: int
WANTS_RECIPE: int
WANTS_RESULT: int
WANTS_PROOF: int

class Error(RuntimeError): ...

class Block:
    """The base of a buffer. Everything starts as zero or None. It asks the buffer's `pinned` unless it is sure that
    only the buffer's own tensors use the storage. `inspect` closes the gate."""

    registry: Any
    handle: int  # The engine's; 0 once it has let go.
    name: str | None
    kind: int
    key: int
    address: int
    size: int
    skew: int  # The engine moves whole aligned blocks.
    on_loan: bool  # It is far, and the lender is putting other memory under it.
    saver_count: int  # Of the tensors on this storage that we hold.
    own_aliases: int  # Further tensors on its storage that are not the script's, such as FSDP's views of a shard.
    idle_from: int  # The tick from which an activation may move although the script holds it.
    moves: int
    away: bool
    exposed: bool
    left_exposed: bool  # It has been away while the script held it.
    written: bool  # Since the engine last forgot writes, even if the tape has marked it again.
    tensor: Callable[[], Tensor | None]  # A weak reference. If it is set, the only one that may have the storage.
    held: UntypedStorage | None
    block: UntypedStorage | None
    recipe: Any  # With `drop(buffer)` and `fill(buffer)`.
    snapshot_reference: weakref.ref[Any] | None  # With `part` and `join` around a move, and `leave_home`.

    def __init__(self, registry: Ledger[Any], kind: int, storage: UntypedStorage, /) -> None: ...
    def follow(self, storage: UntypedStorage, /) -> None: ...
    def storage(self) -> UntypedStorage | None: ...
    def snapshot(self) -> Any: ...
    def holders(self) -> list[Saved]: ...
    def open_window(self) -> bool:
        """On the CPU, gives a buffer that is away an address which it can keep. False if it must stay instead."""

    def note_writes(self) -> bool:
        """Comes before anyone else marks the storage. False if the buffer is over."""

    def is_over(self) -> bool:
        """An activation that autograd is done with is over even if the script keeps the tensor, unless it is away."""

    def inspect(self) -> int: ...
    def hold(self) -> None: ...
    def will_write(self) -> None: ...
    def move(self, address: int, place: int, /) -> None: ...
    def drop(self) -> None: ...

class Saved:
    """What autograd holds in place of a tensor. One that Python makes holds a detached alias."""

    tensor: Tensor
    attributes: dict[str, Any] | None  # Those of the original, unless `tensor` is that itself.
    born: int  # The tick of the save, for one that is kept.
    computed: bool
    buffer: Any
    is_compiled: bool  # Compiled code will say when it needs the tensor, so unpacking it is no use.

    def __new__(cls, tensor: Tensor, /) -> Saved: ...
    def attach(self, buffer: Block, /) -> None: ...

class Ledger(Generic[_B]):
    """The base of the registry. It calls that one's `new_buffer` and `rename`."""

    engine: Engine
    by_key: dict[int, _B]
    deaths: list[_B]  # Those that may be over. Filled at any moment and on any thread, and read at the next tick.
    visited: list[UntypedStorage]  # Kept alive until the engine returns.
    clock: int
    thread: int  # The one that ticks, or 0.
    idle_ticks: int
    addresses_fixed: bool  # A CUDA graph has captured them.

    def __init__(self, engine: Engine, buffer: type[_B], on_device: UntypedStorage, idle_ticks: int, /) -> None: ...
    def find(self, tensor: object, /) -> _B | None: ...
    def find_key(self, key: int, /) -> _B | None: ...
    def find_all(self, tensors: Iterable[object], /) -> list[_B]: ...
    def adopt(self, tensor: object, kind: int, name: str | None = None, /) -> _B | None:
        """The tensor's buffer, which is new if need be. None for tensors that are small, elsewhere or not ordinary."""

    def add(self, buffer: _B, /) -> None: ...
    def remove(self, buffer: _B, /) -> None: ...
    def bury(self) -> None: ...
    def take_kept(self) -> list[Saved]:
        """The saved activations that have no buffers, because the plan never moves them. The oldest come first."""

class Pacer(Generic[_B]):
    """The base of the ticker, which supplies what is rare. `names` are those of Models.known."""

    buffers: Any
    features: Any
    lock: threading.RLock
    silent: list[set[str]]  # By kind, the labels of the ticks that the plan has no use for.
    stack: list[str]
    owned: list[_B]  # What the module just entered, or the operation under way, uses.
    unpacked: list[Saved] | None  # If it is a list, each unpack adds to it.
    deferred: list[Callable[[], None]]  # What was asked for while `inside`.
    output: weakref.ref[Tensor] | None  # The latest plain tensor that a module has returned.
    failures: int  # Of calls into the engine.
    attached: bool
    inside: bool  # The engine is running, and with it perhaps a signal handler or a finaliser.
    compiled_node: int  # What this autograd node saves is for compiled code.
    capturing: bool
    paused: bool

    def __init__(
        self, buffers: Ledger[_B], device: object, features: object, lock: threading.RLock, names: Any, gpu: int, /
    ) -> None: ...
    def attends(self) -> bool: ...
    def call(self, function: Callable[..., object], /, *arguments: object) -> None:
        """The way into the engine for everything but a tick that may move a buffer."""

    def tick(self, kind: int, label: str, uses: Sequence[_B] = (), input_bytes: int = 0, /) -> None: ...
    def report(self, kind: int, label: str, uses: Sequence[_B], input_bytes: int, /) -> None:
        """A tick, past the features."""

    def passes_over(self, kind: int, label: str, /) -> bool:
        """Stands in for a tick that the plan has no use for, while the run needs no guard."""

    def adopt(self, tensor: object, kind: int, name: str | None = None, /) -> _B | None:
        """As the ledger's, unless the engine is out of reach."""

    def gradient_ready(self, parameter: Tensor, /) -> None: ...
    def pack(self, tensor: Tensor, /) -> Saved: ...
    def unpack(self, saved: Saved, /) -> Tensor: ...
    def enter(self, module: nn.Module, args: object, kwargs: object, /) -> tuple[str, int] | None:
        """Unless it returns None, `leave` must get that: the name and depth, or -1 for another thread's call."""

    def descend(self, module: nn.Module, name: str, /) -> tuple[str, int]: ...
    def note_output(self, output: _T, /) -> _T: ...
    def leave(self, token: tuple[str, int], /) -> None: ...

class Lineage:
    """Numbers the operator calls of one thread, and their results. It calls its subclass's `rule_for`, `vouch_for` and
    `random_states`. A storage's number lasts as long as its mark, and through its moves."""

    costly_call: int  # The number of the one under way, or 0.

    def begin(self) -> None: ...
    def end(self) -> None:
        """Raises what its methods have raised."""

class Engine:
    """liboffrt, running a plan or, without one, recording. It calls back into `device` and the buffers."""

    def __init__(
        self, device: object, gpu: int, plan: bytes | None, spill_dir: bytes | None, strict: bool, profiled: bool, /
    ) -> None: ...
    def name(self, handle: int, name: str, /) -> None: ...
    def set_plan(self, path: bytes, /) -> None: ...
    def add_plan(self, path: bytes, /) -> tuple[int, int, int, int, int]:
        """Its number on the shelf, then the figures of `read_plan`. This and the next two are off_shelf's functions."""

    def use_plan(self, number: int, visits: bool, /) -> None: ...
    def remove_plan(self, number: int, /) -> None: ...
    def expects(self, kind: int, label: str, /) -> bool: ...
    def repeat_step(self) -> None:
        """The step tick that follows only lets a new plan or recorder start there, and is not counted."""

    def progress(self) -> tuple[int, bool]:
        """The passes that this step has completed, and whether the latest has reached backward."""

    def departures(self) -> tuple[int, int]:
        """How often the run has left its plans by needing more memory, and how often by taking another way."""

    def count_as_recorded(self) -> None:
        """Counts this step among those off the plan."""

    def open_recorder(self) -> int:
        """Gives its number. An engine without a plan starts with number 0 at work."""

    def resume_recorder(self, number: int, profiled: bool, /) -> None: ...
    def suspend_recorder(self) -> None: ...
    def close_recorder(self, number: int, /) -> None: ...
    def recorded(self, number: int, /) -> tuple[int, int, bool]:
        """The steps, the peak had nothing been offloaded, and whether it could resume here."""

    def is_recording(self) -> bool: ...
    def hurry(self) -> None: ...
    def set_room(self, limit: int, /) -> None: ...
    def set_host_limit(self, limit: int, /) -> None: ...
    def usable_bytes(self) -> int:
        """What the process has of the device, and what is free there."""

    def has_recipes(self) -> bool: ...
    def has_fallback(self) -> bool: ...
    def fall_back(self, wanted: bool, /) -> None: ...
    def early_now(self) -> list[Any]:
        """The buffers of the parameters that the plan updates at the latest tick."""

    def step_aside(self, handle: int, /) -> None:
        """This and the next are those of runtime/core/early.h."""

    def pass_place(self, giver: Block, taker: Block, /) -> None: ...
    def exchange(self, pairs: list[tuple[Block, Block]], /) -> bool:
        """The storages of each swap their memory, and with it all that the engine knows of them. None does if any first
        one has lost its number."""

    def saves_in_backward(self) -> bool: ...
    def may_overlap(self, kind: int, label: str, open_ticks: int, /) -> bool:
        """This and the next are off_schedule's functions of the same names."""

    def guard_unseen(self) -> None: ...
    def wants(self) -> int:
        """The WANTS flags for the time until the next tick."""

    def silent_labels(self, kind: int, /) -> set[str]:
        """Those whose ticks of this kind the plan has no use for."""

    def set_recipe(self, sources: Sequence[Block], /) -> None:
        """For the activation that was added last."""

    def begin_trial(self, sources: Sequence[Block], lead_ticks: int, /) -> None: ...
    def end_trial(self) -> None: ...
    def confirm_trials(self, buffers: Sequence[Block], /) -> None: ...
    def note_result(self, size: int, /) -> int:
        """This and the next are off_recorder's functions of the same names."""

    def note_repeat(self, number: int, the_same: bool, /) -> None: ...
    def set_stream(self, stream: int, /) -> None: ...
    def make_room(self, keep: Sequence[Block], /) -> None: ...
    def relieve(self, lack: int, /) -> None:
        """This and the next are off_guard's functions of the same names."""

    def idle_bytes(self) -> int: ...
    def touch(self, buffers: Sequence[Block], /) -> None: ...
    def planned_model(self) -> list[str]: ...
    def planned_labels(self, kind: int, /) -> set[str]: ...
    def planned_names(self, kind: int, only_used: bool = False, /) -> list[str]: ...
    def check_model(self, lines: list[str], /) -> None: ...
    def write_profile(
        self,
        path: bytes,
        description: tuple[list[tuple[str, str, int]], list[str], str, str, float],
        candidates: tuple[dict[str, tuple[object, ...]], dict[str, tuple[object, ...]]],
        rank: tuple[int, int, int, int, int, Callable[[], None]] | None,
        recorder: int = 0,
        input_bytes: int = 0,
        may_spare_disk: bool = False,
        /,
    ) -> None:
        """The description: modules (name, class, parent), the model's lines, the command, the framework, python_s.
        Candidates for the host and for early updates, by name: a tick's label, `clipped`, then as in off_candidate.
        The rank: its number, the job's and the node's size, bucket and gathered bytes, and how it meets the others."""

    def keep_timeline(self) -> None: ...
    def stats(self) -> str: ...
    def process_bytes(self) -> int: ...
    def drain(self) -> None: ...
    def restore(self) -> None:
        """Those that are pinned at their homes stay there."""

    def close(self) -> None: ...

def read_plan(path: bytes, /) -> tuple[str, int, int, int, int]:
    """The device, and in bytes the limit, predicted peak, base and slack."""

def write_file(path: bytes, text: str | bytes, /) -> None: ...
def parse_size(text: str, /) -> int: ...
def format_size(size: int, /) -> str: ...
def mapped_page(engine: Engine, size: int, /) -> int:
    """The device's address of new host memory like a home's, which lasts until the engine closes. 0 if it has none."""

def learn_tensors(sample: object, address: int, size: int, /) -> None:
    """Finds where, among its `size` bytes, a plain tensor has the address of its C++ part."""

def hide_observers(change: int, /) -> bool:
    """Counts those on a stack of dispatch modes, which PyTorch's formulas then ignore. False if that fails."""

def learn_torch(by_name: dict[str, object], /) -> None: ...
def intercept(owner: type, name: str, listener: Callable[[Any], None] = ..., /) -> bool:
    """A method of a built-in type first tells the listener of its object or, without one, waits at the gate. Like the
    next two it is for good, and false if the type has no such method."""

def intercept_backward(owner: type, name: str, /) -> bool:
    """Lets the gate tell a thread that only waits for autograd's."""

def intercept_copies(owner: type, name: str, /) -> bool: ...
def listen_to_copies(listener: Callable[[Tensor, Tensor], None] | None, /) -> None:
    """It gets the source and the result of each call of what has been intercepted."""

def intercept_conversions(owner: type, name: str, replace: Callable[[Tensor, Any, Any], Tensor], /) -> bool:
    """For `cpu` and `to`. `replace` gets a result on the CPU that is no copy, and what `to` was given."""

def intercept_new_data(owner: type, name: str, /) -> bool:
    """Lets backward see what is assigned to a saved tensor's `.data`."""

def watch_threads(on_gpu: bool, /) -> bool:
    """Puts the gate, which runtime/binding/gate.h describes, before every loaded library that uses PyTorch."""

def pass_gate() -> None: ...
def alone(function: Callable[[bool], _T], insists: bool, /) -> _T:
    """Calls a function with the gate closed, and tells it whether all other threads are out. That is waited for for a
    second or, if it `insists`, a minute."""

def copy_for_child(address: int, size: int, /) -> None:
    """This and the next are off_spill's."""

def forget_copies() -> None: ...
def engine_calls() -> int: ...
def storage_key(tensor: object, /) -> int:
    """Identifies the storage of a tensor for as long as that storage lives. 0 for anything else, and for tensors
    without one, such as sparse ones and the wrappers of torch.func."""

def peek(key: int, /) -> tuple[int, int, int]:
    """A storage's address, deleter context and size, without counting as an access."""

def tensor_count(key: int, /) -> int:
    """How many tensors share a storage that has a Python object."""

def watch(storage: UntypedStorage, note: object = None, /) -> None:
    """Marks a storage copy-on-write with no second owner. The next request for a writable pointer to it, from any
    alias or extension, clears the mark without copying; version counters would miss writes through `.data`.
    A note lasts as long as the mark."""

def unwatch(storage: UntypedStorage, /) -> None:
    """Asks for a writable pointer, which nobody keeps."""

def is_watched(key: int, /) -> bool:
    """Only for a storage that PyTorch allocated."""

def has_our_mark(storage: UntypedStorage, /) -> bool: ...
def note_of(storage: UntypedStorage, /) -> object: ...
def twin(storage: UntypedStorage, /) -> UntypedStorage:
    """A copy-on-write copy. Both are marked, and whichever is written to first gets memory of its own."""

def install_kernel(key: int, passing_key: int, sample_keys: int, key_sets: tuple[int, ...], /) -> None:
    """For good. The sets are those of off_keys. The first call that it gets must be of the sample operator."""

def kernel_is_ready() -> bool: ...
def leave_file(path: object, /) -> None:
    """Moves the weights whose home is that file to the spill file."""

def watch_writers() -> None:
    """Has that come before Python opens a file for writing."""

def watch_uploads(wanted: bool, /) -> None:
    """Notes which of a GPU's blocks are filled from mapped files, for runtime/devices/origin.h; or forgets that."""

def note_upload(block: int, size: int, path: bytes, offset: int, /) -> None:
    """Adds to those notes, while they are taken."""

def set_lender(lender: object, key: int, keys: int, samples: tuple[int, ...], /) -> bool:
    """For far storages, which runtime/binding/far.h describes. Its kernel will be at that dispatch key, given also as a
    set. The samples are the keys of a plain, a marked and a sealed storage. False if they are not as expected."""

def any_far() -> bool:
    """Whether a storage has ever been."""

def may_be_far(key: int, /) -> bool:
    """It is, or may be on loan to another thread."""

def in_turn(function: Callable[[], object], /) -> None:
    """Calls it while no other thread has a loan or starts an operator."""

def bring_near(storage: UntypedStorage, /) -> None:
    """If it is far, gives it a block for good."""

def prepare_trade(key: int, /) -> None: ...
def trade_memory(key: int, other_key: int, /) -> bool:
    """Two storages of one size swap memory, mark and seal, unless the first was reached since `prepare_trade`."""

def copy_far(target: int, source: int, size: int, /) -> None:
    """Between the host's memory and an address of a far storage, either way."""

def current_lineage() -> Lineage | None: ...
def number_of(storage: UntypedStorage, /) -> int: ...
def set_number(storage: UntypedStorage, number: int = ..., /) -> int:
    """By default a new one. Marks it, unless the number is 0."""

def forget_numbers() -> None: ...
def part_twins_in_order() -> None:
    """Puts the copy that parts a GPU's twins on the current stream, on versions that use the default one."""

def set_forward_node(number: int, /) -> None:
    """Sets the counter with which autograd numbers this thread's nodes."""

def repoint(key: int, address: int, size: int, /) -> None:
    """Frees a storage's memory, and points it at memory that it does not own."""

def transplant(key: int, donor_key: int, skew: int = 0, /) -> None:
    """Frees a storage's memory, and gives it the donor's, from `skew` bytes in."""

def absorb(key: int, donor_key: int, /) -> None:
    """Copies a storage out of a file mapping into the donor's memory, equally aligned, and transplants."""

def page_out(address: int, size: int, /) -> None:
    """Asks the kernel to take these pages out of memory, which changes no value."""

def unmap_unchanged(address: int, size: int, /) -> None:
    """Unmaps the pages of a private mapping that still equal its file. No thread may write to it meanwhile."""

def host_update(
    method: int, form: tuple[int, int, int], addresses: tuple[int, ...], threads: int, /, **rule: object
) -> None:
    """Runs a kernel. The form and the five addresses are an off_operands, and the rule an off_update_rule. It may
    have five more addresses, as `before`."""

def host_variant() -> str: ...
def host_calibrate(threads: int, /) -> float: ...
def host_plan(engine: Engine, /) -> tuple[list[str], str]:
    """The parameters that the plan updates on the host, and its master dtype."""

def host_reach(engine: Engine, handle: int, fence: int, /) -> tuple[int, int]:
    """Sends a buffer home, waits until the device has done with it, and gives the home's address. 0 if it must stay."""

def is_idle(engine: Engine, handle: int, /) -> bool:
    """Whether neither the latest tick nor the plan wants the buffer on the device now."""

def host_is_due(engine: Engine, handle: int, /) -> bool:
    """Whether the plan has the host start on this gradient now."""

def current_home(engine: Engine, handle: int, /) -> int:
    """For a buffer that is unwritten: a pinned home that has its values at the next sign, or 0."""

def take_spare(engine: Engine, handle: int, spare: bytearray, /) -> int:
    """Puts a second home for the buffer into `spare`, which is empty, and gives its address. 0 if there is no room."""

def change_home(engine: Engine, handle: int, spare: bytearray, /) -> None:
    """A buffer that is away moves to that home, and leaves its own there."""

def give_spare(engine: Engine, handle: int, spare: bytearray, /) -> None: ...
def post_sign(engine: Engine, /) -> tuple[int, int]:
    """Follows all compute and stores so far. It must be awaited once, on any thread, before the engine is closed."""

def await_sign(sign: tuple[int, int], /) -> None: ...
def swap_storages(pairs: list[tuple[UntypedStorage, UntypedStorage]], /) -> bool:
    """Each two of the CPU's swap their memory. None do if any first one has lost its number."""

def next_operation(engine: Engine, /) -> str | None:
    """The label of the tick that the plan expects next, if that is an operation."""

def inference_casts(engine: Engine, /) -> list[tuple[str, str, str]] | None:
    """For each cast the weight's name, its copy's and the dtype. None for training."""

def casts_in_use(engine: Engine, /) -> list[str]:
    """The weights whose narrow copies the plan uses from the latest tick on."""

def note_call(engine: Engine, input_bytes: int, /) -> None: ...
def bring_in(engine: Engine, buffers: Sequence[Block], room: int, /) -> None:
    """Between ticks: fetches the buffers, after making room for them and for `room` bytes more."""

def follow_busiest_rank(engine: Engine, /) -> None:
    """From now on it also carries out the ticks that the plan has and that only other ranks make."""

def share_host(engine: Engine, local_ranks: int, /) -> None:
    """Leaves a recording only its share of the host's memory."""

def sleep_start(engine: Engine, buffers: Sequence[Block], /) -> int:
    """This and the next five are the functions of runtime/core/sleep.h. Each gives the size of the copies it starts."""

def sleep_finish(engine: Engine, buffers: Sequence[Block], /) -> int: ...
def wake_start(engine: Engine, buffers: Sequence[Block], /) -> int: ...
def wake_finish(engine: Engine, buffers: Sequence[Block], /) -> int: ...
def pause_serve(engine: Engine, uses: Sequence[Block], /) -> int: ...
def pause_end(engine: Engine, needed: Sequence[Block], /) -> int: ...
def pause_begin(engine: Engine, /) -> None:
    """Pauses a recording too."""

def asleep_bytes(engine: Engine, buffers: Sequence[Block], /) -> int: ...
def synchronize(engine: Engine, /) -> None:
    """Waits for the device, and drops the spill file's pages."""

def stop_sweeping(engine: Engine, /) -> None:
    """Until the next sleep, nothing points at a home."""

def reserve_open(gpu: int, expected: int, make_room: Callable[[int], int], /) -> None:
    """Serves PyTorch's allocator on that GPU from a heap, with no budget yet. `expected` sizes its chunks."""

def reserve_close() -> None:
    """New memory comes from CUDA again, and the heap's goes back as it is freed."""

def reserve_set_budget(size: int, /) -> None: ...
def reserve_bypass(on: bool, /) -> None:
    """For this thread."""

def reserve_trim() -> None:
    """Returns the heap's free memory to the driver."""

def reserve_admit(gpu: int, /) -> None: ...
def reserve_holds(address: int, /) -> bool: ...
def reserve_usage(gpu: int, /) -> tuple[int, int, int, int, int, int, int]:
    """As in _reserve.Usage."""

def heap_install() -> None: ...
def heap_do_without() -> None:
    """Makes malloc return large blocks to the system."""

def heap_set_target(target: int, base: int, /) -> None: ...
def heap_release() -> None:
    """Returns the free memory of the heap and of malloc to the system."""

def heap_usage() -> tuple[int, int, int]:
    """Bytes allocated, resident outside the heap, and resident at the process's peak."""

def heap_sample() -> tuple[int, int, int]:
    """Bytes allocated, and the most allocated and the most outside the heap since the previous sample."""
