"""Opens and runs packages. Only `elements` and `pytorch_runner` import PyTorch."""
