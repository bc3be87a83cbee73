"""Kernels of the fused losses of the dense models. docs/ops/model_losses.md describes the design."""
