import enum
from collections.abc import Callable, Sequence
from typing import Any

XLA_HANDLERS: dict[str, Any]

class Isa(enum.Enum):
    baseline = 0
    avx2 = 1
    avx512 = 2

class SmcPath(enum.Enum):
    resident = 0
    tiled = 1

class OpmPath(enum.Enum):
    shallow = 0
    fused = 1
    general = 2

class KernelKind(enum.Enum):
    step = 0
    step_packed = 1
    step_prepare = 2
    step_spans = 3
    series_resident = 4
    series_packed = 5
    series_tiled = 6
    series_compact = 7

MAX_COMPONENTS: int
MAX_ENTRIES: int

class TorchHost:
    allocates_quickly: bool
    def __init__(self, torch: Any, /) -> None: ...
    def is_unwatched(self, tensors: Sequence[Any], by_autograd: bool, /) -> bool: ...

# torch's, or else empty(like, shape, dtype).
_Host = TorchHost | Callable[[Any, tuple[int, ...], str], Any]

class TorchStream:
    def __init__(self, generator: Any, threads: int, /) -> None: ...

class ModuleStep:
    def __init__(
        self,
        host: TorchHost,
        forward: Callable[..., Any],
        own_hooks: Sequence[str],
        global_hooks: Sequence[dict[Any, Any]],
        stream_for: Callable[[int], TorchStream | None],
        /,
    ) -> None: ...
    def call(self, module: Any, args: Any, kwargs: Any, /) -> tuple[Any, Any] | None: ...
    def forward(self, module: Any, /, *arguments: Any) -> tuple[Any, Any] | None: ...

class Program:
    ranks: list[int]
    def __init__(
        self,
        compiler: Any,
        real: str,
        state_size: int,
        scratch_size: int,
        operations: float,
        heavy: bool,
        names: Sequence[str],
        ranks: Sequence[int],
        /,
    ) -> None: ...

class Preferences:
    isa: Isa | None
    smc: SmcPath | None
    opm: OpmPath | None

class DeviceProperties:
    isa: Isa
    threads: int
    compute_capability: int
    multiprocessors: int

class DeviceArray:
    shape: tuple[int, ...]
    dtype: str
    index: int
    def __init__(self, shape: tuple[int, ...], dtype: str, index: int, /) -> None: ...
    def upload(self, source: Any, /) -> None: ...
    def broadcast_to(self, shape: tuple[int, ...], /) -> None: ...
    def download(self, target: Any, /) -> None: ...

class Placeholder:
    def __init__(
        self,
        shape: tuple[int, ...],
        seen_as: tuple[int, ...],
        dtype: str,
        index: int,
        place: int,
        /,
    ) -> None: ...

def store_for_xla(arguments: tuple[Any, ...], on_gpu: bool, /) -> list[int]: ...
def opm_bytes_to_keep(arrays: tuple[Any, ...], options: tuple[Any, ...], most: int, /) -> int: ...
def opm_fused_depth(gpu: int, products: str, hidden: int, pair_channels: int, /) -> int: ...
def preferences() -> Preferences: ...
def properties_of(cuda_index: int, /) -> DeviceProperties: ...
def cuda_device_name(cuda_index: int, /) -> str: ...
def cuda_device_count() -> int: ...
def built_with_cuda() -> bool: ...
def cpu_blas_name() -> str: ...
def check_covariance(name: str, covariance: Any, definite: bool, /) -> None: ...
def nvrtc_version() -> str: ...
def compile_kernel(source: str, kernel: str, options: list[str], /) -> bytes: ...
def check_convention(name: str, /) -> None: ...
def smc_step(host: _Host, /, *arguments: Any) -> tuple[Any, Any, Any, Any]: ...
def smc_plain_step(host: TorchHost, /, *arguments: Any) -> tuple[Any, ...] | None: ...
def smc_resample(host: _Host, /, *arguments: Any) -> tuple[Any, Any]: ...
def smc_filter(host: _Host, /, *arguments: Any) -> list[Any]: ...
def preferred_opm_path() -> int: ...
def outer_product_mean(
    host: _Host,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    residual: Any,
    in_place: bool,
    kept: Any,
    rows: tuple[int, int] | None = None,
    columns: tuple[int, int] | None = None,
    /,
) -> Any: ...
def outer_product_mean_backward(
    host: _Host,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    gradient: Any,
    wanted: list[bool],
    kept: Any,
    rows: tuple[int, int] | None = None,
    columns: tuple[int, int] | None = None,
    /,
) -> list[Any]: ...
