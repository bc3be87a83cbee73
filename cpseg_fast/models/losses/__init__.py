"""Label assignment and training losses of the dense models.

Each model has a composition of public ops and PyTorch, which defines its losses and runs on the CPU, and an
equivalent that uses the fused Triton ops of `ops.py`. docs/ops/model_losses.md describes both.
"""
