"""A server's processes, and the memory and CPU time that they take."""

import psutil


def processes_of(process_id: int) -> list[psutil.Process]:
    """The process, and then its children: for tokenwire, the front end and the engine process."""
    first = psutil.Process(process_id)
    return [first, *first.children()]


def resident_bytes(processes: list[psutil.Process], with_files: bool = True) -> int:
    """The pages of mapped files, such as libraries, can be dropped. Each process that maps one counts it."""
    memories = [process.memory_info() for process in processes]
    return sum(memory.rss if with_files else memory.rss - memory.shared for memory in memories)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
