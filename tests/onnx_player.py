"""Replays recorded trials through ONNX models, with NumPy and ONNX Runtime alone."""

import sys

import numpy as np
import onnxruntime

for name in sys.argv[1:]:
    session, recorded = onnxruntime.InferenceSession(f"{name}.onnx"), np.load(f"{name}.npz")
    inputs = {each.name: each.shape for each in session.get_inputs()}
    outputs = [each.name for each in session.get_outputs()]
    for rows in (1, 5):
        memory = np.zeros((rows, inputs["memory"][1]), dtype=np.float32)
        for time in range(len(recorded["reward"])):
            feed = {key: recorded[key][time, :rows] for key in inputs if key != "memory"}
            results = dict(zip(outputs, session.run(None, feed | {"memory": memory}), strict=True))
            memory = results.pop("next_memory")
            for key, value in results.items():
                np.testing.assert_allclose(
                    value, recorded[key][time, :rows], atol=1e-4, err_msg=f"{name} {key}"
                )
assert not {"torch", "lightmeta"} & sys.modules.keys()
