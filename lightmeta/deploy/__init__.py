"""From a checkpoint to a control loop, an ONNX model or a video."""
