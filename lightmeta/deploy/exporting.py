"""From a checkpoint to an ONNX model."""

import importlib.util
import logging
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lightmeta
from lightmeta.deploy.loading import load_acting
from lightmeta.deploy.step import AgentStep
from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.storage.files import local_path, publishing


def export(
    path: str | Path, out: str | Path, *, applied_action: bool = False, trust: Sequence[str] = ()
) -> None:
    """Write one step of a trained agent as an ONNX model, for any number of envs at once.

    Args:
        path: A checkpoint of an agent that does not plan.
        out: The ``.onnx`` file.
        applied_action: Add an input of that name: the last action as the plant got it, from any controller.
        trust: The modules that a checkpoint from someone else may import.
    """
    out = local_path(out, "out")
    if out.suffix != ".onnx":
        raise ConfigError(f"The model's name must end in .onnx, but is {out}.")
    if importlib.util.find_spec("onnxscript") is None:
        raise ConfigError("Exporting needs the onnx extra. Install it: pip install onnx onnxscript")
    method = load_acting(path, trust=trust)
    if getattr(method, "planner", None) is not None:
        raise CheckpointError(
            f"{path} holds an agent that plans, which cannot be exported. Use lightmeta.load."
        )
    if (agent := method.agent()).needs_task:
        raise CheckpointError(f"{path} holds a control that is told its task. Use lightmeta.load.")
    step = AgentStep(agent, method.spec, method.instruments(), applied_action=applied_action).eval()
    # More than one row, or the batch size would be taken for a constant.
    inputs, batch = step.example_inputs(3), torch.export.Dim("batch")
    arguments = tuple(inputs.values())

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.export.export(step, arguments, dynamic_shapes=(tuple({0: batch} for _ in inputs),))
        traced = traced.run_decompositions({torch.ops.aten.erfinv.default: _erfinv})
        program = torch.onnx.export(
            traced, input_names=list(inputs), output_names=step.output_names(), optimize=False, verbose=False
        )
        assert program is not None
        _simplify(program.model)
    shape: Any = program.model.graph.inputs[0].shape
    program.rename_axes({str(shape[0]): "batch"})
    program.model.metadata_props.update(lightmeta=lightmeta.__version__, method=type(method).__name__)
    # The nodes' notes hold the paths of the source files on this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with publishing(out, binary=True) as file:
        file.write(program.model_proto.SerializeToString())


def _simplify(model: Any) -> None:
    """Fold constants, but leave fusing to the runtime: onnxscript breaks on a tensor clamped twice."""
    from onnx_ir.passes import common
    from onnxscript import optimizer

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    common.CommonSubexpressionEliminationPass()(model)
    optimizer.remove_unused_nodes(model)
    common.OutputFixPass()(model)
    common.NameFixPass()(model)


def _erfinv(values: Tensor) -> Tensor:
    """ONNX has erf but not its inverse, so this takes Newton steps from an approximation."""
    values = values.clamp(-1 + 1e-6, 1 - 1e-6)
    guess = values.sign() * (-math.pi / 4 * (1 - values.square()).log()).sqrt()
    for _ in range(6):
        guess = guess - (guess.erf() - values) * math.sqrt(math.pi) / 2 * guess.square().exp()
    return guess
