def instruction_sets() -> list[str]: ...
def forked() -> bool: ...
def usable_threads(wanted: int, /) -> int: ...
def forward(
    instruction_set: int,
    threads: int,
    layer: tuple[object, ...],
    buffers: tuple[object, ...],
    record_width: int,
    /,
) -> None: ...
def backward(
    instruction_set: int,
    threads: int,
    layer: tuple[object, ...],
    buffers: tuple[object, ...],
    record_width: int,
    /,
) -> None: ...
