"""The tasks, by name. All their data is synthetic."""

from benchmarks.real_work.tasks.chat import CHAT
from benchmarks.real_work.tasks.extraction import EXTRACTION
from benchmarks.real_work.tasks.held_out import HELD_OUT
from benchmarks.real_work.tasks.routing import ROUTING
from benchmarks.real_work.tasks.tool_calls import TOOL_CALLS

TASKS = {task.name: task for task in (ROUTING, EXTRACTION, TOOL_CALLS, CHAT, HELD_OUT)}
