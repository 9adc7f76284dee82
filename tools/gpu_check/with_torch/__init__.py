"""The steps that call the C ABI on PyTorch's tensors, and each operator's side of them."""
