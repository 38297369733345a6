"""Each process of a private Ray imports this first, as most of its start is loading code."""

from orchestrator.startup import collect_garbage_rarely

collect_garbage_rarely()
