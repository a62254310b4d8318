"""Embedding tables, and all that touches TorchRec or FBGEMM."""
