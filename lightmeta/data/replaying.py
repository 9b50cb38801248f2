"""Replaying the kernels of an agent's step, as a capture does those of an update."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightmeta import internals
from lightmeta.agents import Agent, State
from lightmeta.training.staleness import frozen_settings, is_library_code


def frozen_agent(agent: Agent) -> list[object] | None:
    """All that a recording of ``agent``'s step rests on, or ``None`` if it must not be recorded."""
    modules = list(agent.modules())
    # A greedy policy holds a function of its critic, and PEARL's agent one of its method.
    functions = [each for module in modules for each in vars(module).values() if inspect.isroutine(each)]
    owners: list[Any] = [agent, *(getattr(each, "__self__", None) for each in functions)]
    is_plain = all(module.is_replayable for module in modules if isinstance(module, Agent))
    if not (is_plain and all(isinstance(owner, nn.Module) and is_library_code(owner) for owner in owners)):
        return None
    return [frozen_settings(owner) for owner in owners]


class ReplayedStep:
    """Records ``step`` on a CPU in its first call. Each later call overwrites the results of the last.

    A step that cannot be recorded runs as it is. Either way it gives the same bits.
    """

    def __init__(self, step: Callable[[State], State]) -> None:
        self._step, self._failed = step, False
        self._recording: Any = None
        self._inputs: State = {}
        self._results: State = {}

    def __call__(self, inputs: State) -> State:
        if self._recording is None:
            return self._step(inputs) if self._failed else self._record(inputs)
        internals.copy_each([self._inputs[name] for name in inputs], list(inputs.values()))
        self._recording.replay()
        return self._results

    def _record(self, inputs: State) -> State:
        from lightmeta.training.recording import Recording

        # Inference mode would hand over whole layers, which cannot write into given memory.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {name: each.clone() for name, each in inputs.items()}
            given = [each.untyped_storage() for each in self._inputs.values()]
            with Recording() as recording:
                # The next call's inputs must not overwrite a result before it is read.
                results = {
                    name: each.clone() if each.untyped_storage() in given else each
                    for name, each in self._step(self._inputs).items()
                }
            self._failed = bool(recording.failure) or not self._prepare(recording, results)
        return results

    def _prepare(self, recording: Any, results: State) -> bool:
        """Whether ``recording`` survives a first replay, which is then taken back."""
        undo = recording.snapshot()
        try:
            self._results = dict(zip(results, recording.finish(*results.values()), strict=True))
            recording.replay()
        except Exception:
            return False
        finally:
            undo()
        self._recording = recording
        return True
